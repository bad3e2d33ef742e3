# The wording of the synthetic resumes. The format is described in grammar.py.
name: [<surname> <given_name>|<surname><given_name>]
introduction: |
  my name is <name> | 我的名字叫<name>
  hello, I am <name>, and thank you for reading | 您好，我是<name>，感谢阅读
  resume of <name>, <role> | <role><name>的简历
  applicant: <name> | 应聘者：<name>
  this is <name>, answering your job posting | 本人<name>，看到招聘启事特来应聘
  <name> here, hoping to join your team | 我是<name>，希望加入贵团队
  a short profile of <name> follows | 以下是<name>的个人简介
  I am <name>, originally from <place> | 我叫<name>，老家在<place>
  dear hiring manager, <name> writing | 尊敬的招聘经理，我是<name>
  candidate <name>, referred by a friend | 候选人<name>，经朋友推荐
  allow me to introduce myself: <name> | 请允许我自我介绍：<name>
  application submitted by <name> | 本申请由<name>提交
age_note: |
  I am <age> years old | 我今年<age>岁
  age: <age> | 年龄：<age>
  I turned <age> this spring | 今年春天刚满<age>岁
  at <age>, I am ready for more responsibility | <age>岁的我愿意承担更多责任
  currently aged <age> | 现年<age>周岁
  I am now <age> and in good health | 目前<age>岁，身体健康
  my age is <age> | 本人年龄为<age>岁
contact.phone: |
  phone: <contact_information> | 联系电话：<contact_information>
  please call <contact_information> after six | 请在六点后致电<contact_information>
  my mobile number is <contact_information> | 我的手机号是<contact_information>
  reach me on <contact_information> | 可拨打<contact_information>找到我
  text <contact_information> to arrange an interview | 安排面试请发短信至<contact_information>
  <contact_information> is the best number to try | 打<contact_information>最容易联系上
  I answer <contact_information> on weekdays | 工作日可接听<contact_information>
contact.email: |
  email: <contact_information> | 电子邮箱：<contact_information>
  write to <contact_information> for references | 如需推荐信请写信至<contact_information>
  I check <contact_information> daily | 我每天查看<contact_information>
  replies can go to <contact_information> | 回复请发到<contact_information>
  contact me at <contact_information> | 可通过<contact_information>与我联系
  send any questions to <contact_information> | 如有问题请发送至<contact_information>
studies.school_major_degree: |
  I studied <major> at <alma_mater> and hold <a_degree> | 我曾在<alma_mater>学习<major>，拥有<education>
  <alma_mater> awarded me <a_degree> in <major> | <alma_mater>毕业，取得<major>专业<education>
  education: <education>, <major>, <alma_mater> | 教育背景：<education>，<major>，<alma_mater>
  I earned my <education> at <alma_mater>, majoring in <major> | 在<alma_mater>获得<education>，主修<major>
  graduated from <alma_mater> with <a_degree> in <major> | 毕业于<alma_mater><major>专业，具有<education>
  after reading <major> at <alma_mater>, I left with <a_degree> | 在<alma_mater>读完<major>后拿到<education>
  my <education> in <major> comes from <alma_mater> | 我的<major>专业<education>是在<alma_mater>取得的
  trained in <major>, with <a_degree> from <alma_mater> | <major>科班出身，持有<alma_mater>的<education>
studies.school_major: |
  I studied <major> at <alma_mater> | 我曾就读于<alma_mater>，专业是<major>
  a graduate of <alma_mater>, where I focused on <major> | <alma_mater>毕业生，在校主攻<major>
  my training in <major> began at <alma_mater> | 我对<major>的学习始于<alma_mater>
studies.school_degree: |
  I hold <a_degree> from <alma_mater> | 我拥有<alma_mater>的<education>
  I attended <alma_mater> and finished with <a_degree> | 曾就读<alma_mater>并取得<education>
studies.major_degree: |
  I have <a_degree> in <major> | 我具有<major>专业的<education>
  highest qualification: <education>, in <major> | 最高学历：<education>，专业为<major>
  I chose <major> as my subject and completed <a_degree> | 我选择了<major>专业并取得<education>
studies.school: [I graduated from <alma_mater>|我毕业于<alma_mater>]
studies.major: [my major was <major>|我所学的专业是<major>]
studies.degree: [I hold <a_degree>|我已取得<education>]
a_degree: [a <education>|<education>]
education.associate: [college diploma|大专学历, vocational diploma|高职学历]
education.bachelor: [bachelor's degree|学士学位, first degree|本科学历, bachelor's degree|学士学位]
education.master: [master's degree|硕士学位, postgraduate degree|研究生学历]
education.doctor: [doctorate|博士学位, doctoral degree|博士学历]
alma_mater: |
  <place> University | <place>大学
  <place> Institute of Technology | <place>理工学院
  <place> Normal University | <place>师范大学
  <place> City University | <place>城市大学
  <place> Polytechnic University | <place>工业大学
  <place> Union University | <place>联合大学
  <place> University of Science | <place>科学大学
hobby_note: |
  in my free time I enjoy <interests_and_hobbies> | 业余时间我喜欢<interests_and_hobbies>
  hobbies: <interests_and_hobbies> | 兴趣爱好：<interests_and_hobbies>
  weekends are for <interests_and_hobbies> | 周末通常用来<interests_and_hobbies>
  <interests_and_hobbies> helps me unwind | <interests_and_hobbies>能让我放松身心
  outside work I love <interests_and_hobbies> | 工作之余热爱<interests_and_hobbies>
  friends know how keen I am on <interests_and_hobbies> | 朋友都知道我痴迷<interests_and_hobbies>
  I recently took up <interests_and_hobbies> | 最近我开始尝试<interests_and_hobbies>
interests_and_hobbies: [swimming|游泳, playing chess|下国际象棋, mountain climbing|登山, baking bread|烤面包,
  calligraphy|练书法, playing the violin|拉小提琴, table tennis|打乒乓球, bird watching|观鸟, cycling|骑行,
  street photography|街头摄影, reading history|读史书, growing flowers|养花, playing guitar|弹吉他, yoga|练瑜伽,
  distance running|长跑, oil painting|画油画, fishing|钓鱼, ice skating|滑冰, collecting stamps|集邮,
  choir singing|合唱, camping|露营, making pottery|做陶艺, badminton|打羽毛球, writing poems|写诗]
job: |
  I have spent <years> years as <a_role> at <employer>, where I <duty> | 我在<employer>担任<role><years>年，负责<duty>
  in my work as <a_role> for <employer>, I <duty> | 作为<employer>的<role>，我负责<duty>
  for the last <years> years I <duty> at <employer> | 过去<years>年我一直在<employer><duty>
  <employer> hired me <years> years ago, and there I <duty> | <years>年前入职<employer>，其间负责<duty>
  in my most recent job I <duty> and <duty> | 最近的工作是<duty>以及<duty>
  during my time with <employer> I mainly <duty> | 在<employer>任职期间主要<duty>
  experience: <years> years at <employer>, in which I <duty> | 工作经历：在<employer>任职<years>年，<duty>
  I started out as a trainee at <employer>, and later on I <duty> | 从<employer>的实习生做起，后来负责<duty>
employer: [a small startup|一家初创公司, a listed company|一家上市公司, a family firm|一家家族企业,
  a joint venture|一家合资企业, the <place> Group|<place>集团, a foreign business|一家外资企业,
  a state enterprise|一家国有企业, <place> Holdings|<place>控股]
a_role: [a <role>|<role>]
achievement: |
  in the course of last year I <feat> | 去年我<feat>
  the thing I am most proud of is that I <feat> | 最让我自豪的是<feat>
  working together with <few> of my colleagues, I <feat> | 我与<few>名同事一起<feat>
  although the budget was tight, we still <feat> | 尽管预算紧张，我们仍<feat>
  in the space of <few> months my team <feat> | 我的团队在<few>个月内<feat>
  I was given a promotion after I <feat> | 因<feat>而获得晋升
  one of the projects that I led <feat> | 我主导的一个项目<feat>
skills: |
  I am skilled in both <skill> and <skill> | 熟练掌握<skill>和<skill>
  my main strengths lie in <skill> and <skill> | 我的强项是<skill>与<skill>
  my colleagues often come to me when they need help with <skill> | 同事遇到<skill>问题常向我请教
  I know <skill> very well and am in the middle of learning <skill> | 我精通<skill>，正在学习<skill>
  key skills: <skill>, <skill> | 主要技能：<skill>、<skill>
  years of daily practice have given me a lot of confidence in <skill> | 长期实践使我对<skill>很有把握
  in the past I have taught a number of short courses on <skill> | 曾讲授<skill>方面的短期课程
character: |
  people who know me describe me as <trait> and <trait> | 大家评价我<trait>、<trait>
  I try to be <trait>, even when I am under pressure | 即使面对压力，我也力求做到<trait>
  my former managers have all found me to be <trait> | 以前的主管认为我<trait>
  by nature I am <trait> as well as <trait> | 我生性<trait>，而且<trait>
  being <trait> has earned me the trust of clients | <trait>让我赢得了客户的信任
  you will find me <trait> from day one | 您会发现我始终<trait>
trait: [patient|耐心细致, reliable|踏实可靠, curious|勤学好问, calm|沉着冷静, well organized|做事有条理,
  honest|诚实守信, quick to learn|善于学习, easy to work with|容易相处, decisive|行事果断, hard working|勤奋努力,
  optimistic|积极乐观, modest|谦虚低调]
goal: |
  as a next step I hope to <aim> | 下一步我希望<aim>
  I am changing jobs in order to <aim> | 这次换工作是为了<aim>
  the ideal post would let me <aim> | 理想的岗位能让我<aim>
  my long term plan is to <aim> | 我的长期规划是<aim>
  your opening appeals to me because I could <aim> | 贵司职位吸引我之处在于可以<aim>
  given the chance, I would like to <aim> | 若有机会，我愿意<aim>
aim: [lead a small team|带领一个小团队, work on overseas projects|参与海外项目, live closer to my parents|离父母更近一些,
  tackle harder problems|解决更难的问题, mentor new staff|指导新员工, build something from scratch|从零开始做一番事业,
  deepen my expertise|提升专业水平, deal directly with customers|直接面对客户]
extra: [I can start within <few> weeks|可在<few>周内到岗, frequent travel is no problem|能够接受经常出差,
  salary is open to discussion|薪资待遇可以面议, I speak fluent English and some French|英语流利且略懂法语,
  I have a clean driving licence|持有驾照且无违章记录, willing to move to another city|愿意到其他城市工作,
  remote work would suit me best|更倾向于远程办公, work samples are available on request|可按要求提供工作成果,
  twice named employee of the year|两次获评年度优秀员工, certified in first aid|持有急救证书,
  evening shifts are acceptable|可以接受晚班, my current contract ends soon|现有合同即将到期]

major.software: [computer science|计算机科学, software engineering|软件工程, information security|信息安全,
  applied mathematics|应用数学, artificial intelligence|人工智能, network engineering|网络工程, data science|数据科学]
role.software: [developer|开发工程师, test engineer|测试工程师, systems architect|系统架构师, data analyst|数据分析师]
duty.software: [maintained the payment system|维护支付系统, built mobile apps|开发手机应用, reviewed code|审查代码,
  managed cloud servers|管理云服务器, designed search features|设计搜索功能, wrote internal tools|编写内部工具]
feat.software: [cut page load time by <percent>|将页面加载时间缩短了<percent>, shipped <few> major releases|发布了<few>个重要版本,
  replaced an aging database without downtime|在不停机的情况下更换了旧数据库, halved the number of crashes|使崩溃次数减半]
skill.software: [database tuning|数据库调优, automated testing|自动化测试, web development|网站开发,
  system design|系统设计, shell scripting|脚本编写, fault diagnosis|故障排查]

major.finance: [accounting|会计学, finance|金融学, economics|经济学, statistics|统计学, taxation|税收学,
  financial management|财务管理, insurance|保险学]
role.finance: [cost accountant|成本会计, risk analyst|风险分析师, treasury manager|资金经理, tax adviser|税务顾问]
duty.finance: [prepared monthly statements|编制月度报表, checked loan requests|审核贷款申请, ran the payroll|核算工资,
  tracked cash flow|跟踪现金流, handled annual audits|对接年度审计, valued new investments|评估新投资项目]
feat.finance: [reduced bad debt by <percent>|将坏账减少了<percent>, uncovered <few> billing errors|查出了<few>处账目差错,
  secured a cheaper line of credit|争取到利率更低的授信, sped up the quarterly close|加快了季度结账速度]
skill.finance: [budget planning|预算编制, spreadsheet models|表格建模, tax filing|纳税申报, credit rating|信用评级,
  internal controls|内部控制, revenue forecasts|收入预测]

major.engineering: [mechanical engineering|机械工程, civil engineering|土木工程, automation|自动化,
  electrical engineering|电气工程, materials science|材料科学, vehicle engineering|车辆工程, architecture|建筑学]
role.engineering: [site supervisor|现场主管, design engineer|设计工程师, quality inspector|质检员, project engineer|项目工程师]
duty.engineering: [drew up technical plans|绘制技术图纸, inspected heavy equipment|检查重型设备, tested prototypes|测试样机,
  supervised contractors|监督施工单位, scheduled repairs|安排维修计划, approved supplier parts|验收供应商零件]
feat.engineering: [lowered energy use by <percent>|将能耗降低了<percent>, filed <few> patents|申请了<few>项专利,
  opened a new workshop ahead of schedule|提前建成了新车间, fixed a stubborn vibration fault|解决了顽固的振动故障]
skill.engineering: [stress analysis|应力分析, safety checks|安全检查, cost estimates|造价估算, precision measurement|精密测量,
  process control|过程控制, technical drawing|工程制图]

major.media: [journalism|新闻学, advertising|广告学, graphic design|平面设计, Chinese literature|汉语言文学,
  digital media|数字媒体, English literature|英语文学, broadcasting|广播电视学]
role.media: [copy editor|文字编辑, video producer|视频制作人, brand planner|品牌策划, press officer|新闻专员]
duty.media: [edited a weekly newsletter|编辑每周通讯, produced short films|制作短片, interviewed guests|采访嘉宾,
  ran social accounts|运营社交账号, planned launch events|策划发布活动, drafted speeches|起草演讲稿]
feat.media: [grew our audience by <percent>|使受众增长了<percent>, won <few> regional awards|赢得了<few>个地区奖项,
  created a popular interview series|打造了一档热门访谈节目, gave the brand a fresh look|让品牌形象焕然一新]
skill.media: [page layout|版面设计, script writing|剧本写作, sound editing|音频剪辑, fact checking|事实核查,
  public speaking|公开演讲, audience research|受众调研]

major.science: [chemistry|化学, biology|生物学, food science|食品科学, pharmacy|药学, environmental science|环境科学,
  applied chemistry|应用化学, physics|物理学]
role.science: [lab technician|实验员, research assistant|研究助理, product scientist|产品研发员, lab manager|实验室主管]
duty.science: [analyzed water samples|分析水样, developed new formulas|研发新配方, calibrated instruments|校准仪器,
  recorded trial results|记录试验结果, screened raw materials|筛选原材料, wrote grant proposals|撰写课题申请]
feat.science: [raised yields by <percent>|将产率提高了<percent>, published <few> papers|发表了<few>篇论文,
  passed a national lab inspection|通过了国家级实验室评审, found a safer solvent|找到了更安全的溶剂]
skill.science: [experiment design|实验设计, sample preparation|样品制备, microscope work|显微观察, data cleaning|数据整理,
  report writing|报告撰写, waste handling|废物处理]

major.business: [marketing|市场营销, business administration|工商管理, international trade|国际贸易, logistics|物流管理,
  human resources|人力资源, tourism management|旅游管理, psychology|心理学]
role.business: [sales manager|销售经理, buyer|采购专员, recruiter|招聘专员, store manager|门店经理]
duty.business: [looked after key accounts|维护重点客户, negotiated contracts|洽谈合同, trained new hires|培训新人,
  organized trade fairs|组织展会, controlled stock levels|控制库存, resolved complaints|处理投诉]
feat.business: [lifted sales by <percent>|将销售额提升了<percent>, opened <few> new branches|开设了<few>家新网点,
  won back our largest customer|挽回了最大的客户, shortened delivery times|缩短了交货周期]
skill.business: [price negotiation|价格谈判, market surveys|市场调查, team coaching|团队辅导, customer service|客户服务,
  supplier selection|供应商筛选, event planning|活动策划]
