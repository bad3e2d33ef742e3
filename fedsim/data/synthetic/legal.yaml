# The wording of the synthetic case summaries. The format is described in grammar.py.
he.male: [he|他]
he.female: [she|她]
his.male: [his|其]
his.female: [her|其]
gender.male: [male|男, male|男, a man|男性]
gender.female: [female|女, female|女, a woman|女性]
who: [<surname>|<surname>某]
defendant: |
  the defendant is <who>, <particulars> | 被告人<who>，<particulars>
  this case concerns <who>, <particulars> | 本案涉及<who>，<particulars>
  accused: <who>, <particulars> | 被告：<who>，<particulars>
  the file identifies the suspect as <who>, <particulars> | 卷宗载明嫌疑人<who>，<particulars>
  before the court stands <who>, <particulars> | 受审人<who>，<particulars>
  the person named in the papers is <who>, <particulars> | 文书所列<who>，<particulars>
  records describe <who> as follows: <particulars> | 据档案，<who>，<particulars>
  <who>, <particulars>, is the only one on trial | <who>，<particulars>，单独受审
  checks have been made on <who>, <particulars> | 经核查，<who>，<particulars>
birth: |
  born on <date_of_birth> | <date_of_birth>出生
  date of birth <date_of_birth> | 出生日期<date_of_birth>
  who was born <date_of_birth> | 生于<date_of_birth>
  with a birth date of <date_of_birth> | 生日<date_of_birth>
  born locally on <date_of_birth> | <date_of_birth>生于本地
  whose birth is recorded as <date_of_birth> | 登记为<date_of_birth>生
residence: |
  living at <home_address> | 住<home_address>
  a resident of <home_address> | 家住<home_address>
  registered at <home_address> | 户籍<home_address>
  home address <home_address> | 住址<home_address>
  who rents a room at <home_address> | 租住<home_address>
  staying for now at <home_address> | 暂住<home_address>
  whose present home is <home_address> | 现居<home_address>
# Chinese names the larger place first, so each level needs a rule of its own.
city: [<place> City|<place>市, <place> County|<place>县]
town: [<place>]
home_address: |
  <house> <place> Road, <town> Town, <city> | <city><town>镇<place>路<house>号
  <house> <place> Street, <city> | <city><place>街<house>号
  <house> <place> Village, <town> Township, <city> | <city><town>乡<place>村<house>号
  Building <few>, <place> Gardens, <city> | <city><place>花园<few>栋
  No. <house> <place> Lane, <city> | <city><place>巷<house>号
  <house> <place> Avenue, <town> Town, <city> | <city><town>镇<place>大道<house>号
  Unit <few>, <house> <place> Road, <city> | <city><place>路<house>号<few>单元
identity: |
  ID number <id_number> | 身份证号<id_number>
  holder of identity card <id_number> | 持身份证<id_number>
  citizen number <id_number> | 公民号码<id_number>
  with papers numbered <id_number> | 证件号<id_number>
  whose ID card reads <id_number> | 身份证为<id_number>
  listed under the number <id_number> | 登记号码<id_number>
background: [a farmer by trade|务农, out of work at the time|无业, a delivery driver|送货员, married with children|已婚已育,
  running a small shop|个体户, a cook in a canteen|食堂厨师, with no criminal record|无前科, a factory worker|工人,
  divorced some years ago|早年离异, employed as a guard|保安, a member of the sales staff|销售员, a day laborer|打零工]
when: |
  in <month> <year> | <year>年<month>
  one night in <month> | <month>某夜
  early in <year> | <year>年初
  on a morning in <month> | <month>某日晨
  toward the end of <year> | <year>年底
  in the middle of last <month> | 去年<month>中旬
  during the summer of <year> | <year>年夏
incident: |
  <when>, <who> <act> | <when>，<who><act>
  it is alleged that <who> <act> <when> | 据控，<who><when><act>
  the inquiry found that <when> <who> <act> | 经查，<when><who><act>
  according to witnesses, <who> <act> <when> | 证人称<who><when><act>
  <who> <act> <when> | <who>于<when><act>
  the evidence shows that <when> <who> <act> | 证据显示<when><who><act>
  by <his> own account, <who> <act> <when> | <who>自述<when><act>
spot: [a night market|夜市, the bus station|车站, a parking lot|停车场, an internet cafe|网吧, a hotel lobby|酒店,
  a building site|工地, the town square|广场, a tea house|茶馆, a shopping mall|商场, the ferry dock|渡口]
goods: [a mobile phone|手机, a gold necklace|金项链, a laptop|电脑, a leather handbag|皮包, a wrist watch|手表,
  a digital camera|相机, a wallet full of cash|钱包, a jade bracelet|玉镯]
victim: [a neighbor|邻居, a former colleague|前同事, a taxi driver|出租车司机, an elderly stranger|老人, a street vendor|摊贩,
  a business partner|合伙人, a distant relative|远亲, an old classmate|同学, a tourist|游客]
wares: [cigarettes|香烟, bottles of liquor|白酒, car parts|汽配, fireworks|烟花, bags of fertilizer|化肥, batteries|电池]
arrest: |
  <he> turned up at the police station <few> days later to confess | <few>日后自首
  officers traced the suspect through camera footage | 警方凭监控将其查获
  an arrest was made at <spot> the next day | 次日在<spot>被捕
  after <few> months on the run, <he> was caught | 潜逃<few>个月后落网
  <his> family persuaded the suspect to surrender | 经家人劝说投案
  a tip from the public led to <his> capture | 因群众举报归案
  <he> came in for questioning after a phone call | 经电话传唤到案
  a patrol stopped and held the suspect soon afterwards | 随后被巡警抓获
  <he> was picked up while trying to board a train | 欲乘火车时被抓
  the matter came to light only <few> weeks later | <few>周后案发
  detectives found the suspect hiding with a friend | 在友人家被抓获
  <he> was taken into custody that same week | 当周即被拘留
resistance: |
  <he> struck an officer during the arrest, adding a count of <criminal_charges.arrest> | 被捕时殴打民警，另涉<criminal_charges.arrest>
  for fighting the officers who came, <he> also faces <criminal_charges.arrest> | 因暴力抗拒抓捕，加控<criminal_charges.arrest>
criminal_charges.arrest: [assaulting police|袭警罪, obstructing official duties|妨害公务罪]
charge: |
  <who> is charged with <criminal_charges> | <who>被控<criminal_charges>
  prosecutors have brought a case of <criminal_charges> | 检方以<criminal_charges>起诉
  the indictment alleges <criminal_charges> | 起诉书指控<criminal_charges>
  <who> is to stand trial for <criminal_charges> | <who>将因<criminal_charges>受审
  a case was opened on suspicion of <criminal_charges> | 因涉嫌<criminal_charges>立案
  in the view of the state, the conduct amounts to <criminal_charges> | 公诉方认为构成<criminal_charges>
  the offence in question is <criminal_charges> | 所涉罪名为<criminal_charges>
  a count of <criminal_charges> has been filed against <who> | 已对<who>提起<criminal_charges>指控
  <who> must answer for <criminal_charges> | 应以<criminal_charges>追究<who>
  the district court has accepted a case of <criminal_charges> | 区法院受理<criminal_charges>一案
  police recommend prosecution for <criminal_charges> | 警方建议按<criminal_charges>起诉
  <criminal_charges> is the main accusation | 主要罪名系<criminal_charges>
closing: |
  <plea>, and <status> | <plea>，<status>
  <plea>, while <status> | <plea>，<status>
  <status>; <plea> | <status>；<plea>
plea: [<he> admits the facts|其供认不讳, <he> denies any intent|其否认故意, counsel asks for leniency|律师请求从轻,
  <he> has shown remorse|其已悔罪, the defense disputes the evidence|辩方质疑证据,
  <he> has chosen to stay silent|其保持沉默, <he> has offered to pay a fine|其愿缴罚金,
  <he> has asked for a lawyer|其要求请律师, <he> has changed <his> story twice|其两度翻供,
  <he> is willing to plead guilty|其愿认罪, <his> family has written to the judge|家属已致信法官,
  <he> says others were to blame|其归咎他人]
status: [bail has been granted|已获保释, a hearing is set for next month|下月开庭, the verdict is still to come|尚未宣判,
  a term of <few> months is sought|建议判<few>个月, the detention has been extended|羁押已延长,
  the trial will be open to the public|将公开审理, more evidence is being gathered|正补充侦查,
  a single judge will hear the case|将独任审理, <few> witnesses are due to appear|<few>人将作证,
  probation is being considered|拟适用缓刑, an expert report is awaited|尚待鉴定, the hearing has been put off|庭审延期]

# Each offence is a topic, which ties the charge to what was done.
offence: [theft, fraud, robbery, injury, driving, extortion, gambling, drugs, bribery, embezzlement, arson, smuggling,
  crash, detention, damage, fakes, fencing, logging]
criminal_charges.theft: [theft|盗窃罪]
act.theft: |
  quietly took <goods> from <victim> at <spot> | 在<spot>窃取<victim>的<goods>
  broke into the home of <victim> and left with <goods> | 潜入<victim>家偷走<goods>
criminal_charges.fraud: [fraud|诈骗罪]
act.fraud: |
  talked <victim> into paying <sum> for a job that did not exist | 虚构招工骗取<victim><sum>
  posed as a bank clerk to get <sum> out of <victim> | 冒充银行职员骗<victim><sum>
criminal_charges.robbery: [robbery|抢劫罪]
act.robbery: |
  pulled a knife on <victim> and demanded <goods> | 持刀逼<victim>交出<goods>
  knocked down <victim> near <spot> and ran off with <goods> | 在<spot>打倒<victim>抢走<goods>
criminal_charges.injury: [intentional injury|故意伤害罪]
act.injury: |
  broke the nose of <victim> in a quarrel at <spot> | 在<spot>争吵中打断<victim>鼻骨
  wounded <victim> with a bottle over an unpaid debt | 因债务持瓶砸伤<victim>
criminal_charges.driving: [dangerous driving|危险驾驶罪]
act.driving: |
  drove a van past <spot> while heavily drunk | 醉驾货车途经<spot>
  raced another car through <few> red lights | 飙车连闯<few>个红灯
criminal_charges.extortion: [extortion|敲诈勒索罪]
act.extortion: |
  used private photos to squeeze <sum> out of <victim> | 以隐私照要挟<victim>索要<sum>
  sent threats to <victim> until <sum> was handed over | 恐吓<victim>索得<sum>
criminal_charges.gambling: [running a casino|开设赌场罪]
act.gambling: |
  set up card tables behind <spot> and took a cut of <sum> | 在<spot>设局抽头<sum>
  collected bets worth <sum> through a chat group | 建群收取赌注<sum>
criminal_charges.drugs: [drug trafficking|贩卖毒品罪]
act.drugs: |
  sold <few> grams of heroin to <victim> | 向<victim>出售海洛因<few>克
  traded <few> packets of illegal drugs at <spot> | 在<spot>贩售毒品<few>包
criminal_charges.bribery: [offering bribes|行贿罪]
act.bribery: |
  gave an official <sum> in order to win a contract | 为中标送官员<sum>
  slipped an inspector <goods> and <sum> for a permit | 为办证送检查员<goods>及<sum>
criminal_charges.embezzlement: [embezzlement|职务侵占罪]
act.embezzlement: |
  moved <sum> of company money into a personal account | 将公司<sum>转入私账
  kept <sum> that customers had paid to <his> employer | 截留单位货款<sum>
criminal_charges.arson: [arson|放火罪]
act.arson: |
  set fire to a shed that belonged to <victim> | 点燃<victim>的棚屋
  poured fuel on a pile of boxes at <spot> and lit it | 在<spot>泼油点燃纸箱
criminal_charges.smuggling: [smuggling goods|走私货物罪]
act.smuggling: |
  brought <wares> over the border to evade <sum> in duty | 偷运<wares>入境逃税<sum>
  hid <few> crates of <wares> from customs in a boat | 船藏<wares><few>箱逃避海关
criminal_charges.crash: [causing a traffic accident|交通肇事罪]
act.crash: |
  ran over <victim> outside <spot> and drove away | 在<spot>外撞倒<victim>后逃逸
  fell asleep at the wheel and badly hurt <few> people | 疲劳驾驶致<few>人重伤
criminal_charges.detention: [unlawful detention|非法拘禁罪]
act.detention: |
  locked <victim> in a basement for <few> days | 将<victim>锁在地下室<few>天
  held <victim> captive to recover a loan of <sum> | 为讨<sum>欠款扣押<victim>
criminal_charges.damage: [destruction of property|故意毁坏财物罪]
act.damage: |
  smashed the windows of <few> cars near <spot> | 在<spot>砸坏<few>辆车
  wrecked furniture worth <sum> to get back at <victim> | 为报复<victim>砸毁<sum>家具
criminal_charges.fakes: [selling fake products|销售伪劣产品罪]
act.fakes: |
  passed off inferior <wares> as genuine, earning <sum> | 售卖假<wares>获利<sum>
  supplied counterfeit <wares> to <few> local stores | 向<few>家店供应假<wares>
criminal_charges.fencing: [concealing criminal proceeds|隐瞒犯罪所得罪]
act.fencing: |
  bought <goods> at <spot>, knowing it was stolen | 在<spot>明知是赃物仍购<goods>
  stored stolen <wares> as a favor to <victim> | 替<victim>窝藏被盗<wares>
criminal_charges.logging: [illegal logging|滥伐林木罪]
act.logging: |
  cleared <few> acres of pine forest without a permit | 无证砍伐松林<few>英亩
  cut down a hillside of trees and sold them for <sum> | 私伐山林卖得<sum>
