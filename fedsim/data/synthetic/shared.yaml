# Rules that all synthetic domains share. The format is described in grammar.py.
few: [3, 4, 5, 6, 7, 8, 9]
# Names of people and places are put together from syllables.
surname: [Wang|王, Li|李, Zhang|张, Liu|刘, Chen|陈, Yang|杨, Huang|黄, Zhao|赵, Wu|吴, Zhou|周, Xu|徐, Sun|孙,
  Ma|马, Zhu|朱, Hu|胡, Guo|郭, Lin|林, Gao|高, Luo|罗, Zheng|郑, Liang|梁, Xie|谢, Song|宋, Tang|唐, Han|韩,
  Feng|冯, Deng|邓, Cao|曹, Peng|彭, Zeng|曾, Xiao|肖, Tian|田, Dong|董, Pan|潘, Yuan|袁, Cai|蔡, Jiang|蒋, Yu|余,
  Du|杜, Ye|叶, Cheng|程, Wei|魏, Su|苏, Ding|丁, Ren|任, Lu|卢, Yao|姚, Shen|沈]
given_name: [<given_start><given_end>]
given_start: [Jia|嘉, Zi|子, Yu|雨, Si|思, Wen|文, Xiao|晓, Ming|明, Jun|俊, Hai|海, Ya|雅, Zhi|志, Shu|书,
  Yi|一, Jing|静, Tian|天, Mei|美, Jian|建, Xin|欣, Hong|宏, Ruo|若, Li|立, Kai|凯, Meng|梦, Pei|佩]
given_end: [hua|华, ning|宁, xuan|轩, ting|婷, jie|杰, lin|琳, hao|浩, qi|琪, feng|峰, han|涵, ran|然, tong|彤,
  bo|博, yue|悦, chen|晨, min|敏, tao|涛, hui|慧, rui|睿, fei|菲, dong|东, qing|晴, wei|伟, ping|平]
place: [<place_start><place_end>]
place_start: [Qing|青, Bai|白, Jin|金, Yun|云, Dong|东, Nan|南, Xi|西, Bei|北, Song|松, Mei|梅, Long|龙, Feng|枫,
  Chang|长, Ping|平, Yong|永, Xin|新, Liu|柳, Shi|石, Tong|桐, Lan|兰, Hong|红, Yu|玉, Ming|明, Tai|泰]
place_end: [he|河, shan|山, hu|湖, lin|林, qiao|桥, chuan|川, yang|阳, tian|田, quan|泉, ling|岭, wan|湾, tang|塘,
  xi|溪, gang|港, yuan|原, hai|海, men|门, jiang|江]
