# Each head against the frequency baseline, on synthetic scenes, in minutes on a CPU:
#   sgg table scenes_heads.yaml
config: scenes_predcls_small.yaml
data:
  scenes: {train: 1000, test: 200}
heads:
  - {name: Frequency, head: FrequencyPredictor}
  - {name: IMP, head: IMPPredictor, options: {hidden_dim: 128}}
  - {name: MOTIFS, head: MotifPredictor}
  - {name: VCTree, head: VCTreePredictor}
  - {name: Transformer, head: TransformerPredictor}
  - {name: Causal MOTIFS, head: CausalAnalysisPredictor}
  - name: Causal VCTree
    head: CausalAnalysisPredictor
    settings: {MODEL.ROI_RELATION_HEAD.CAUSAL.CONTEXT_LAYER: vctree}
  - name: Causal VTransE
    head: CausalAnalysisPredictor
    settings: {MODEL.ROI_RELATION_HEAD.CAUSAL.CONTEXT_LAYER: vtranse}
  - {name: PE-Net, head: PENetPredictor, options: {width: 128, dropout: 0.0}}
  - {name: REACT, head: REACTPredictor, options: {dropout: 0.0}}
seeds: [0]
baseline: Frequency
metrics: [R@20, mR@20]
