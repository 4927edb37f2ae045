# What each debiasing method does for the rarest third of the predicates, on vague synthetic scenes.
config: scenes_predcls_small.yaml
data:
  scenes: {train: 2000, test: 400, vague: true}
heads:
  - {name: MOTIFS, head: MotifPredictor}
debias:
  - none
  - reweighting
  - resampling
  - logit_adjustment
  - {name: "logit_adjustment, tau 1", method: logit_adjustment, options: {tau: 1.0}}
seeds: [0, 1, 2]
baseline: MOTIFS
metrics: [R@20, mR@20, tail@20]
