# The original's table of heads on Visual Genome: twelve runs on its published detector, with the
# settings of its README. Each run takes many hours on a GPU.
#   sgg table vg_heads.yaml --detector checkpoints/pretrained_faster_rcnn --set GLOVE_DIR glove
config: e2e_relation_X_101_32_8_FPN_1x.yaml
detector: checkpoints/pretrained_faster_rcnn
settings:
  DTYPE: float16
  SOLVER.IMS_PER_BATCH: 12
  SOLVER.MAX_ITER: 50000
heads:
  - name: IMP
    head: IMPPredictor
    protocol_settings:
      sgcls: {SOLVER.BASE_LR: 0.001}
  - {name: MOTIFS, head: MotifPredictor}
  - name: Transformer
    head: TransformerPredictor
    settings:
      SOLVER.BASE_LR: 0.001
      SOLVER.SCHEDULE.TYPE: WarmupMultiStepLR
      SOLVER.MAX_ITER: 16000
      SOLVER.IMS_PER_BATCH: 16
      SOLVER.STEPS: [10000, 16000]
  - {name: VCTree, head: VCTreePredictor}
protocols: [predcls, sgcls, sgdet]
seeds: [0]  # add two more seeds for a standard deviation
baseline: MOTIFS
metrics: [R, mR, zR]
published:
  source: >-
    Tang et al., in METRICS.md of Scene-Graph-Benchmark.pytorch. Their VCTree reads the boxes in
    the order of the annotations, which can reveal labels in SGCls; the one trained here does not.
  metrics: [R@20, R@50, R@100, mR@20, mR@50, mR@100, zR@20, zR@50, zR@100]
  figures:
    IMP:
      predcls: [54.34, 61.05, 63.06, 8.85, 10.97, 11.77, 12.17, 17.66, 20.25]
      sgcls: [34.01, 37.48, 38.50, 5.21, 6.18, 6.53, 2.01, 3.30, 3.92]
      sgdet: [18.09, 25.94, 31.15, 2.75, 4.17, 5.30, 0.18, 0.38, 0.77]
    MOTIFS:
      predcls: [58.46, 65.18, 67.01, 11.67, 14.79, 16.08, 1.08, 3.24, 5.36]
      sgcls: [35.63, 38.92, 39.77, 6.68, 8.28, 8.81, 0.32, 0.68, 1.13]
      sgdet: [25.48, 32.78, 37.16, 4.98, 6.75, 7.90, 0.0, 0.05, 0.11]
    Transformer:
      predcls: [59.06, 65.55, 67.29, 12.77, 16.30, 17.63, 1.35, 3.63, 5.64]
      sgcls: [36.87, 40.18, 41.02, 8.14, 10.09, 10.73, 0.34, 0.91, 1.39]
      sgdet: [25.55, 33.04, 37.40, 6.01, 8.13, 9.56, 0.04, 0.14, 0.29]
    VCTree:
      predcls: [59.02, 65.42, 67.18, 13.12, 16.74, 18.16, 1.04, 3.27, 5.51]
      sgcls: [42.77, 46.67, 47.64, 9.59, 11.81, 12.52, 0.45, 1.17, 2.08]
      sgdet: [24.53, 31.93, 36.21, 5.38, 7.44, 8.66, 0.10, 0.31, 0.69]
