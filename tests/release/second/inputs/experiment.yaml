config: frequency.yaml
data: {train: truth.jsonl, test: held_out.jsonl}
heads: [FrequencyPredictor]
metrics: [R@20, mR@20]
