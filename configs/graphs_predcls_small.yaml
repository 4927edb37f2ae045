# Causal MOTIFS in PredCls on any graph file, from an ImageNet ResNet-18, in minutes on a CPU:
#   sgg train --config-file configs/graphs_predcls_small.yaml DATASETS.TRAIN my/graphs.jsonl
# For the frequency baseline, add MODEL.ROI_RELATION_HEAD.PREDICTOR FrequencyPredictor and
# another OUTPUT_DIR.
OUTPUT_DIR: ./output/graphs_predcls_small
DATASETS:
  HOLD_OUT: 0.2  # unless DATASETS.TEST is given
DATALOADER:
  NUM_WORKERS: 1
  SIZE_DIVISIBILITY: 32
INPUT:
  MIN_SIZE_TRAIN: [192]
  MAX_SIZE_TRAIN: 288
  MIN_SIZE_TEST: 192
  MAX_SIZE_TEST: 288
  HORIZONTAL_FLIP_PROB_TRAIN: 0.0  # a flip would swap left and right in the predicates
MODEL:
  WEIGHT: hf://timm/resnet18.a1_in1k
  RELATION_ON: true
  RESNETS:
    BACKBONE_OUT_CHANNELS: 32
  RPN:
    RPN_MID_CHANNEL: 32
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 4
    POOLER_SAMPLING_RATIO: 2
    MLP_HEAD_DIM: 256
  ROI_RELATION_HEAD:
    PREDICTOR: CausalAnalysisPredictor
    USE_GT_BOX: true
    USE_GT_OBJECT_LABEL: true
    EMBED_DIM: 64
    TEXT_MODEL: sentence-transformers/all-MiniLM-L6-v2
    CONTEXT_HIDDEN_DIM: 96
    POOLING_ALL_LEVELS: false
    FREQUENCY_SMOOTHING: 20.0
    BATCH_SIZE_PER_IMAGE: 256
    POSITIVE_FRACTION: 0.5
    CAUSAL:
      SPATIAL_FOR_VISION: true
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 4
  BASE_LR: 0.00025
  BIAS_LR_FACTOR: 1.0
  WEIGHT_DECAY: 0.05
  MAX_ITER: 400
  WARMUP_ITERS: 30
  WARMUP_FACTOR: 0.1
  SCHEDULE:
    TYPE: WarmupCosineLR
  PRE_VAL: false
  VAL_PERIOD: 200
  LOG_PERIOD: 50
  CHECKPOINT_PERIOD: 200
  KEEP_CHECKPOINTS: 1
