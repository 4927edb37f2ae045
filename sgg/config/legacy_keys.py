"""Keys of the original that have no effect here. Its saved `config.yml` files list them all."""


def _keys(section: str, names: str) -> set[str]:
    return {f"{section}.{name}" for name in names.split()}


_POOLER = "POOLER_RESOLUTION POOLER_SAMPLING_RATIO POOLER_SCALES"
_EXTRA_HEAD = f"{_POOLER} CONV_LAYERS FEATURE_EXTRACTOR MLP_HEAD_DIM PREDICTOR RESOLUTION"

IGNORED = frozenset().union(
    {"AMP_VERBOSE", "PATHS_CATALOG", "PATHS_DATA"},
    _keys("MODEL", "FLIP_AUG RPN.USE_FPN ROI_HEADS.USE_FPN"),
    _keys("MODEL.RESNETS", "DEFORMABLE_GROUPS RES5_DILATION WITH_MODULATED_DCN"),
    _keys("MODEL.ROI_BOX_HEAD", "NUM_CLASSES CONV_HEAD_DIM DILATION NUM_STACKED_CONVS"),
    _keys("MODEL.ROI_RELATION_HEAD", "NUM_CLASSES REL_PROP"),
    _keys(
        "MODEL.ROI_ATTRIBUTE_HEAD",
        "FEATURE_EXTRACTOR MAX_ATTRIBUTES NUM_ATTRIBUTES PREDICTOR SHARE_BOX_FEATURE_EXTRACTOR",
    ),
    _keys("MODEL.ROI_KEYPOINT_HEAD", f"{_EXTRA_HEAD} SHARE_BOX_FEATURE_EXTRACTOR NUM_CLASSES"),
    _keys(
        "MODEL.ROI_MASK_HEAD",
        f"""{_EXTRA_HEAD} SHARE_BOX_FEATURE_EXTRACTOR DILATION POSTPROCESS_MASKS
        POSTPROCESS_MASKS_THRESHOLD USE_GN""",
    ),
    _keys(
        "MODEL.FBNET",
        """ARCH ARCH_DEF BN_TYPE DET_HEAD_BLOCKS DET_HEAD_LAST_SCALE DET_HEAD_STRIDE DW_CONV_SKIP_BN
        DW_CONV_SKIP_RELU KPTS_HEAD_BLOCKS KPTS_HEAD_LAST_SCALE KPTS_HEAD_STRIDE MASK_HEAD_BLOCKS
        MASK_HEAD_LAST_SCALE MASK_HEAD_STRIDE RPN_BN_TYPE RPN_HEAD_BLOCKS SCALE_FACTOR
        WIDTH_DIVISOR""",
    ),
    _keys(
        "MODEL.RETINANET",
        """ANCHOR_SIZES ANCHOR_STRIDES ASPECT_RATIOS BBOX_REG_BETA BBOX_REG_WEIGHT BG_IOU_THRESHOLD
        FG_IOU_THRESHOLD INFERENCE_TH LOSS_ALPHA LOSS_GAMMA NMS_TH NUM_CLASSES NUM_CONVS OCTAVE
        PRE_NMS_TOP_N PRIOR_PROB SCALES_PER_OCTAVE STRADDLE_THRESH USE_C5""",
    ),
    _keys("SOLVER", "CLIP_NORM PRINT_GRAD_FREQ"),
    _keys(
        "TEST",
        "ALLOW_LOAD_FROM_CACHE DETECTIONS_PER_IMG EXPECTED_RESULTS EXPECTED_RESULTS_SIGMA_TOL",
    ),
    _keys("TEST.BBOX_AUG", "H_FLIP MAX_SIZE SCALES SCALE_H_FLIP"),
    _keys("TEST.RELATION", "GRAPH_IOU_ON MULTIPLE_PREDS SYNC_GATHER"),
)

_USE_NORM = "For group norm in the backbone, set MODEL.BACKBONE.NORM group."

# Switches of features that `sgg` does not have: the values that it accepts, and a hint.
FIXED: dict[str, tuple[tuple[object, ...], str]] = {
    "MODEL.KEYPOINT_ON": ((False,), ""),
    "MODEL.MASK_ON": ((False,), ""),
    "MODEL.RETINANET_ON": ((False,), ""),
    "MODEL.RPN_ONLY": ((False,), ""),
    "MODEL.META_ARCHITECTURE": (("GeneralizedRCNN",), ""),
    "MODEL.FPN.USE_GN": ((False,), _USE_NORM),
    "MODEL.GROUP_NORM.DIM_PER_GP": ((-1,), "Use MODEL.GROUP_NORM.NUM_GROUPS."),
    "MODEL.RESNETS.STAGE_WITH_DCN": (((False,) * 4,), ""),
    "MODEL.RESNETS.STEM_FUNC": (("StemWithFixedBatchNorm",), _USE_NORM),
    "MODEL.RESNETS.TRANS_FUNC": (("BottleneckWithFixedBatchNorm",), _USE_NORM),
    "MODEL.RPN.RPN_HEAD": (("SingleConvRPNHead",), ""),
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": (("FPN2MLPFeatureExtractor",), ""),
    "MODEL.ROI_BOX_HEAD.PREDICTOR": (("FPNPredictor",), ""),
    "MODEL.ROI_BOX_HEAD.USE_GN": ((False,), _USE_NORM),
    # The second is this extractor's earlier name, which the published detector's config has.
    "MODEL.ROI_RELATION_HEAD.FEATURE_EXTRACTOR": (
        ("RelationFeatureExtractor", "MotifsFeatureExtractor"),
        "",
    ),
    "TEST.BBOX_AUG.ENABLED": ((False,), ""),
    "TEST.SAVE_PROPOSALS": ((False,), ""),
}
