# Sentence-to-graph retrieval on your own graphs and captions. SOLVER counts epochs here.
TASK: retrieval
OUTPUT_DIR: ./output/retrieval
RETRIEVAL:
  LOSS: contrastive
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 32
  BASE_LR: 0.00003
  BIAS_LR_FACTOR: 1
  MAX_ITER: 6
  WARMUP_ITERS: 1
  WARMUP_FACTOR: 0.1
  SCHEDULE:
    TYPE: WarmupCosineLR
  PRE_VAL: false
  VAL_PERIOD: 1
  CHECKPOINT_PERIOD: 2
