# The wording of the synthetic clinic notes. The format is described in grammar.py.
he.male: [he|他]
he.female: [she|她]
complaint: |
  <symptom> for <duration> | <symptom>已有<duration>
  came in after <duration> of <symptom> | 因<symptom><duration>而就诊
  reports <symptom> and <symptom> | 自述<symptom>，伴有<symptom>
  the patient has had <symptom> since <onset> | 患者自<onset>起出现<symptom>
  seen today for <symptom>, <course> | 今日因<symptom>来诊，<course>
  has been troubled by <symptom> over the past <duration> | 近<duration>来受<symptom>困扰
  the main complaint is <symptom>, <course> | 主诉<symptom>，<course>
  <he> first noticed <symptom> <duration> ago | <he>于<duration>前开始感到<symptom>
  referred by a local clinic with <symptom> | 因<symptom>由社区诊所转来
  back again because of <symptom> | 本次因<symptom>再次就医
  <symptom> began around <onset>, <course> | <onset>前后出现<symptom>，<course>
  asks for help with <symptom>, <course> | 为<symptom>求诊，<course>
  family describe <duration> of <symptom> | 家属代诉<symptom>约<duration>
duration: [<few> days|<few>天, <few> weeks|<few>周, <few> months|<few>个月, two weeks|两周, a month|一个月,
  ten days|十天, half a year|半年]
onset: [last week|上周, the new year|元旦, last month|上个月, the weekend|周末, a business trip|出差,
  early spring|初春, moving house|搬家, the holidays|假期]
course: [worse at night|夜间加重, on and off|时好时坏, slowly getting worse|逐渐加重, eased by rest|休息后缓解,
  with no clear trigger|无明显诱因, worst on waking|晨起明显, now disturbing sleep|已影响睡眠,
  so far untreated|尚未治疗]
build: |
  height <height>, weight <weight> | 身高<height>，体重<weight>
  weighs <weight> and stands <height> | 体重为<weight>，身高为<height>
  <height> tall, weighing <weight> | 个子<height>，重<weight>
  measured <height> and <weight> today | 今日测得<height>、<weight>
  the nurse recorded <weight> at <height> | 护士记录体重<weight>、身高<height>
  current weight <weight> for a height of <height> | 目前重<weight>，高<height>
  on examination <height>, <weight> | 查体：<height>，<weight>
  <he> is <height> and about <weight> | <he>身高<height>，约<weight>
  weight steady at <weight>, height <height> | 体重稳定在<weight>，身高<height>
  the intake form lists <height> and <weight> | 登记表填写<height>、<weight>
  the scales show <weight>; stands <height> barefoot | 称重<weight>，赤脚量得<height>
  checked in at <weight> and <height> | 挂号时测量为<weight>和<height>
diagnoses.one: [<disease>]
diagnoses.two: [<disease> and <disease>|<disease>及<disease>, <disease> with <disease>|<disease>合并<disease>]
diagnosis: |
  <he> was diagnosed with <diagnoses> | 诊断为<diagnoses>
  the findings point to <diagnoses> | 检查结果提示<diagnoses>
  <test> confirmed <diagnoses> | 经<test>确诊<diagnoses>
  this is most likely <diagnoses> | 考虑<diagnoses>可能性大
  impression: <diagnoses> | 初步印象：<diagnoses>
  the picture fits <diagnoses> | 临床表现符合<diagnoses>
  we suspect <diagnoses>, pending <test> | 疑为<diagnoses>，待<test>明确
  <he> is being treated for <diagnoses> | 现按<diagnoses>治疗
  <test> suggested <diagnoses> | <test>提示<diagnoses>
  a specialist identified <diagnoses> | 专科医生判断为<diagnoses>
  the working diagnosis is <diagnoses> | 目前拟诊<diagnoses>
  signs of <diagnoses> were found | 可见<diagnoses>征象
advice: |
  the patient was advised to <habit> | 嘱患者<habit>
  <he> was started on <drug> | 开始给予<drug>
  should <habit> and return in <few> days | 应<habit>，<few>天后复诊
  prescribed <drug> for <few> days | 开具<drug>，疗程<few>天
  plan: <drug>, then review | 处理：予<drug>后复查
  <he> agreed to try <drug> first | 同意先试用<drug>
  <he> was sent home with <drug> | 带<drug>回家继续治疗
  we reminded the patient to <habit> | 提醒平时注意<habit>
  will <habit> until the next visit | 下次就诊前需<habit>
  continue with <drug> and <habit> | 继续使用<drug>，并<habit>
  follow up by phone next week | 下周安排电话随访
  <he> needs to <habit> from now on | 今后须<habit>
remark: [no known drug allergies|否认药物过敏, appetite is normal|食欲正常, does not smoke|平素不吸烟,
  alert and cooperative|神志清楚且配合检查, works night shifts|经常上夜班, rarely drinks alcohol|很少饮酒,
  lives alone|目前独自居住, takes no regular medicine|无长期用药, seems rather anxious|情绪较为焦虑,
  came with a relative|由亲属陪同, under stress at work|近来工作压力大, vaccines are up to date|疫苗均已接种]
gynecologic_note: |
  she has had <gynecologic_history> | 她曾有<gynecologic_history>
  gynecologic history: <gynecologic_history> | 妇科病史：<gynecologic_history>
  also mentions <gynecologic_history> | 另提及<gynecologic_history>
  <gynecologic_history> <few> years ago | <few>年前有过<gynecologic_history>
  her chart notes <gynecologic_history> | 病历记载有<gynecologic_history>
  once saw a doctor about <gynecologic_history> | 曾因<gynecologic_history>就医
gynecologic_history: [irregular periods|月经不调, a cesarean section|剖宫产, uterine fibroids|子宫肌瘤,
  an ovarian cyst|卵巢囊肿, a miscarriage|自然流产, a cervical polyp|宫颈息肉, painful periods|痛经,
  an ectopic pregnancy|宫外孕, pelvic inflammation|盆腔炎, early menopause|过早绝经, heavy periods|月经过多,
  a premature delivery|早产, endometriosis|子宫内膜异位症, a tubal ligation|输卵管结扎]
history_note: |
  past history of <medical_history> | 既往有<medical_history>史
  had <medical_history> <few> years ago | <few>年前曾有<medical_history>
  old records show <medical_history> | 旧病历显示有<medical_history>
  once in hospital for <medical_history> | 曾因<medical_history>住院
  recovered from <medical_history> long ago | 早年有<medical_history>，已康复
  recalls <medical_history> in the past | 回忆过去有过<medical_history>
medical_history: [appendix surgery|阑尾手术, a broken wrist|手腕骨折, tuberculosis|肺结核, a concussion|脑震荡,
  hernia repair|疝气手术, a broken ankle|脚踝骨折, thyroid surgery|甲状腺手术, severe burns|严重烧伤,
  hepatitis|肝炎, malaria|疟疾, a rib fracture|肋骨骨折, eye surgery|眼部手术]

symptom.chest: [a dry cough|干咳, wheezing|喘息, shortness of breath|气短, thick phlegm|痰多黏稠,
  a tight chest|胸闷, coughing fits|阵发性咳嗽, a low fever|低热]
disease.chest: [asthma|哮喘, chronic bronchitis|慢性支气管炎, pneumonia|肺炎, emphysema|肺气肿, pleurisy|胸膜炎,
  viral pneumonia|病毒性肺炎, influenza|流行性感冒, pulmonary fibrosis|肺纤维化]
test.chest: [a chest film|胸片, lung function tests|肺功能检查]
drug.chest: [an inhaler|吸入剂, cough syrup|止咳糖浆, oral steroids|口服激素]
habit.chest: [avoid smoke and dust|远离烟尘, keep warm|做好保暖, wear a mask outdoors|外出戴口罩]

symptom.stomach: [nausea|恶心, bloating|腹胀, upper belly pain|上腹疼痛, vomiting|呕吐, loose stools|大便稀溏,
  stomach cramps|胃部绞痛, frequent belching|频繁嗳气]
disease.stomach: [chronic gastritis|慢性胃炎, a gastric ulcer|胃溃疡, gallstones|胆结石, acid reflux|胃食管反流,
  colitis|结肠炎, a duodenal ulcer|十二指肠溃疡, irritable bowel syndrome|肠易激综合征, pancreatitis|胰腺炎]
test.stomach: [an abdominal scan|腹部扫描, endoscopy|内镜检查]
drug.stomach: [antacids|抗酸药, digestive enzymes|消化酶, acid blockers|抑酸药]
habit.stomach: [eat smaller meals|少食多餐, avoid spicy food|忌食辛辣, give up coffee|停喝咖啡]

symptom.heart: [palpitations|心悸, chest pain|胸痛, swollen ankles|脚踝水肿, fatigue|乏力, a racing pulse|脉搏过快,
  cold sweats|出冷汗, breathless spells|阵发性气促]
disease.heart: [hypertension|高血压, angina|心绞痛, heart failure|心力衰竭, atrial fibrillation|心房颤动,
  coronary heart disease|冠心病, heart valve disease|心脏瓣膜病, myocarditis|心肌炎]
test.heart: [a cardiac workup|心脏检查, overnight monitoring|夜间监测]
drug.heart: [beta blockers|受体阻滞剂, water pills|利尿剂, blood pressure tablets|降压药]
habit.heart: [cut down on salt|减少盐的摄入, check the pulse daily|每天自测脉搏, avoid heavy effort|避免劳累]

symptom.joints: [joint pain|关节疼痛, stiffness|肢体僵硬, aching legs|双腿酸痛, trouble with stairs|上下楼困难,
  a limp|跛行, pain on bending|弯腰时疼痛, limited movement|活动受限]
disease.joints: [gout|痛风, osteoarthritis|骨关节炎, a slipped disc|椎间盘突出, osteoporosis|骨质疏松,
  tendonitis|肌腱炎, rheumatoid arthritis|类风湿关节炎, sciatica|坐骨神经痛]
test.joints: [imaging|影像检查, a bone scan|骨扫描]
drug.joints: [pain relief patches|止痛贴, ibuprofen|布洛芬, a support brace|护具]
habit.joints: [avoid heavy lifting|避免负重, stretch every morning|每日晨起拉伸, apply a warm pack|局部热敷]

symptom.head: [headaches|头痛, dizziness|头晕, poor sleep|睡眠不佳, blurred vision|视物模糊, poor focus|注意力下降,
  ringing ears|耳鸣, numb fingers|手指麻木]
disease.head: [migraine|偏头痛, anxiety disorder|焦虑症, epilepsy|癫痫, anemia|贫血, depression|抑郁症,
  panic disorder|惊恐障碍, diabetes|糖尿病]
test.head: [a full workup|全面检查, further assessment|进一步评估]
drug.head: [low dose tablets|小剂量片剂, oral medication|口服药物, vitamin supplements|维生素补充剂]
habit.head: [keep regular hours|规律作息, stop driving|暂停驾车, keep a symptom diary|记录症状变化]

symptom.skin: [itching|皮肤瘙痒, a red rash|红色皮疹, peeling skin|皮肤脱屑, small blisters|小水疱,
  burning skin|皮肤灼热, cracked hands|双手干裂, raised patches|皮肤斑块]
disease.skin: [eczema|湿疹, psoriasis|银屑病, shingles|带状疱疹, hives|荨麻疹, contact dermatitis|接触性皮炎,
  allergic dermatitis|过敏性皮炎, ringworm|体癣]
test.skin: [a skin biopsy|皮肤活检, close inspection|仔细视诊]
drug.skin: [a medicated cream|外用药膏, soothing lotion|止痒洗剂, allergy tablets|抗过敏药]
habit.skin: [stop scratching|避免搔抓, wear loose cotton|穿宽松棉衣, avoid hot showers|少用热水洗澡]

symptom.urinary: [frequent urination|尿频, flank pain|腰部疼痛, cloudy urine|尿液浑浊, blood in the urine|血尿,
  chills|畏寒, painful urination|尿痛, lower belly pressure|下腹坠胀]
disease.urinary: [kidney stones|肾结石, cystitis|膀胱炎, a urinary tract infection|尿路感染, nephritis|肾炎,
  a renal cyst|肾囊肿, bladder stones|膀胱结石, chronic kidney disease|慢性肾病]
test.urinary: [ultrasound|超声检查, lab tests|化验]
drug.urinary: [antibiotics|抗生素, painkillers|止痛药, herbal granules|中药颗粒]
habit.urinary: [drink more water|多饮水, avoid long sitting|避免久坐, limit salty snacks|少吃咸食]

symptom.throat: [a sore throat|咽痛, a blocked nose|鼻塞, a hoarse voice|声音嘶哑, sneezing|打喷嚏,
  a runny nose|流鼻涕, loud snoring|严重打鼾, loss of smell|嗅觉减退]
disease.throat: [tonsillitis|扁桃体炎, sinusitis|鼻窦炎, hay fever|花粉症, laryngitis|喉炎, nasal polyps|鼻息肉,
  chronic rhinitis|慢性鼻炎, a common cold|普通感冒]
test.throat: [a bedside exam|床旁检查, a scope exam|鼻咽镜]
drug.throat: [a nasal spray|鼻喷剂, a saline rinse|盐水洗液, throat drops|润喉片]
habit.throat: [rest the voice|少说话, air the bedroom|保持卧室通风, avoid cold drinks|忌冷饮]
