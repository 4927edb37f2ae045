# Overrides of the model's own settings for `sgg fit --model open-vocab`. The command also sets the
# data, the schedule and a cache.
DATALOADER:
  NUM_WORKERS: 1
  ASPECT_RATIO_GROUPING: false
MODEL:
  DETECTOR:
    OPTIONS:
      names: []  # all of the data's labels
      lr_factor: 15.0
      query_lr_factor: 5.0
      other_names_rate: 0.0
  ROI_RELATION_HEAD:
    OPTIONS:
      alias_rate: 0.0
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  BASE_LR: 0.000005  # for predicates that the head knows; `sgg fit` raises it for new ones
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.05
  GRAD_NORM_CLIP: 0.0
  WARMUP_ITERS: 20
  WARMUP_FACTOR: 0.1
  SCHEDULE:
    TYPE: WarmupCosineLR
  PRE_VAL: false
  LOG_PERIOD: 50
  KEEP_CHECKPOINTS: 1
