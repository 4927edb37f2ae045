# Three heads, three debiasing settings and three seeds on synthetic scenes, in minutes on a CPU:
#   sgg table scenes.yaml
config: scenes_predcls_small.yaml
data:
  scenes: {train: 2000, test: 400, vague: true}
heads:
  - {name: MOTIFS, head: MotifPredictor}
  - {name: Transformer, head: TransformerPredictor}
  - {name: PE-Net, head: PENetPredictor, options: {width: 128, dropout: 0.0}}
debias:
  - none
  - reweighting
  - {name: logit adjustment, method: logit_adjustment}
seeds: [0, 1, 2]
metrics: [R@20, mR@20, tail@20]
