# The example head and loss against MOTIFS, on synthetic scenes: sgg table examples/experiment.yaml
plugins: [product_head.py, balanced_focal_loss.py]
config: scenes_predcls_small.yaml
data:
  scenes: {train: 1000, test: 200, vague: true}
heads:
  - {name: MOTIFS, head: MotifPredictor}
  - {name: Product, head: ProductHead, options: {width: 64}}
debias:
  - none
  - {method: focal, options: {gamma: 1.0}}
seeds: [0, 1, 2]
metrics: [R@20, mR@20, tail@20]
