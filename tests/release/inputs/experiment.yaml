plugins: [release_head.py, release_loss.py]
config: tiny.yaml
data: {train: train.jsonl, test: test.jsonl}
detector: detector.pth
heads:
  - {name: Frequency, head: FrequencyPredictor, debias: [none]}
  - {name: Plug-in, head: ReleaseHead, options: {width: 8}, debias: [release_loss]}
debias: [none, release_loss]
metrics: [R@20, mR@20]
