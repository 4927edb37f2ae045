# Retrieval with one step to an epoch.
TASK: retrieval
OUTPUT_DIR: stopped-retrieval
DATASETS: {TEST: [scenes.jsonl], CAPTIONS: captions.tsv}
MODEL: {DEVICE: cpu}
RETRIEVAL: {LOSS: contrastive, EMBED_DIM: 8, TEST_IMAGES: 6, VAL_IMAGES: 0, GALLERY_SIZES: [6]}
SOLVER:
  {OPTIMIZER: AdamW, IMS_PER_BATCH: 12, BASE_LR: 0.0005, MAX_ITER: 4, WARMUP_ITERS: 0, LOG_PERIOD: 1, TO_VAL: false}
