"""Building a Faster R-CNN from the config."""

from functools import partial
from itertools import chain

from sgg.config.load import Section
from sgg.models.backbones.resnet import PyramidBackbone, ResNet, ResNetShape
from sgg.models.backbones.vgg import VGGBackbone
from sgg.models.detectors.base import DetectorSetup
from sgg.models.detectors.faster_rcnn.attribute_head import AttributeLoss, ROIAttributeHead
from sgg.models.detectors.faster_rcnn.balanced_sampler import BalancedSampler
from sgg.models.detectors.faster_rcnn.box_head import BoxHead, BoxHeadLoss, DetectionSelector
from sgg.models.detectors.faster_rcnn.model import FasterRCNN, FasterRCNNRules
from sgg.models.detectors.faster_rcnn.rpn import RPN, Anchors, ProposalSelector, RPNLoss
from sgg.models.detectors.faster_rcnn.targets import BoxCoder, Matcher
from sgg.models.features.pooling import BoxFeatures, Pooler
from sgg.models.layers.norms import group_norm
from sgg.structures.errors import ConfigError

VGG = "VGG-16"


def build_faster_rcnn(model: Section, setup: DetectorSetup) -> FasterRCNN:
    """Return the Faster R-CNN of a config's MODEL section, with new weights."""
    backbone, vocabulary = _backbone(model), setup.vocabulary
    rpn = RPN(_anchors(model, backbone.strides), backbone.channels, model.RPN.RPN_MID_CHANNEL)
    features = partial(
        BoxFeatures,
        build_pooler(model, backbone.strides),
        backbone.channels,
        model.ROI_BOX_HEAD.MLP_HEAD_DIM,
        half_width=model.ATTRIBUTE_ON,
    )
    box_head = BoxHead(
        features(),
        vocabulary.num_classes,
        BoxCoder(model.ROI_HEADS.BBOX_REG_WEIGHTS),
        class_agnostic=model.CLS_AGNOSTIC_BBOX_REG,
    )
    attribute_head = None
    if model.ATTRIBUTE_ON:
        loss = _attribute_loss(model.ROI_ATTRIBUTE_HEAD)
        attribute_head = ROIAttributeHead(features(), vocabulary.num_attributes, loss)
    return FasterRCNN(setup, backbone, rpn, box_head, attribute_head, _rules(model))


def build_pooler(model: Section, strides: tuple[int, ...]) -> Pooler:
    """Return the box pooler, after checking POOLER_SCALES against the backbone's strides."""
    head = model.ROI_BOX_HEAD
    scales = tuple(1 / stride for stride in strides)
    if scales[: len(head.POOLER_SCALES)] != head.POOLER_SCALES:
        raise ConfigError(
            f"MODEL.ROI_BOX_HEAD.POOLER_SCALES is {head.POOLER_SCALES}, but the maps of "
            f"{model.BACKBONE.CONV_BODY} have scales {scales}. Give the first few of those."
        )
    return Pooler(head.POOLER_SCALES, head.POOLER_RESOLUTION, head.POOLER_SAMPLING_RATIO)


def build_sampler(section: Section) -> BalancedSampler:
    """Return the sampler of the RPN, ROI_HEADS or ROI_RELATION_HEAD section."""
    return BalancedSampler(section.BATCH_SIZE_PER_IMAGE, section.POSITIVE_FRACTION)


def _anchors(model: Section, strides: tuple[int, ...]) -> Anchors:
    rpn = model.RPN
    if strides != rpn.ANCHOR_STRIDE:
        is_for_vgg = VGGBackbone.strides == rpn.ANCHOR_STRIDE
        raise ConfigError(
            f"MODEL.RPN.ANCHOR_STRIDE is {rpn.ANCHOR_STRIDE}, but the maps of "
            f"{model.BACKBONE.CONV_BODY} have strides {strides}. Set it to those"
            + (f", or set MODEL.BACKBONE.CONV_BODY {VGG}." if is_for_vgg else ".")
        )
    sizes = [size if isinstance(size, tuple) else (size,) for size in rpn.ANCHOR_SIZES]
    if len(strides) == 1:
        sizes = [tuple(chain(*sizes))]
    if len(sizes) != len(strides) or len({len(level) for level in sizes}) > 1:
        raise ConfigError(
            f"MODEL.RPN.ANCHOR_SIZES is {rpn.ANCHOR_SIZES}. Give {len(strides)} sizes, or as many "
            "lists of equal length: one for each pyramid level."
        )
    return Anchors(strides, sizes, rpn.ASPECT_RATIOS)


def _attribute_loss(head: Section) -> AttributeLoss:
    return AttributeLoss(
        weight=head.ATTRIBUTE_LOSS_WEIGHT,
        binary=head.USE_BINARY_LOSS,
        positive_weight=head.POS_WEIGHT,
        negative_ratio=head.ATTRIBUTE_BGFG_RATIO if head.ATTRIBUTE_BGFG_SAMPLE else None,
    )


def resnet_shape(model: Section) -> ResNetShape:
    """Return the ResNet that the `MODEL` settings describe."""
    resnets = model.RESNETS
    return ResNetShape(
        depth=int(model.BACKBONE.CONV_BODY.split("-")[1]),
        stem_channels=resnets.STEM_OUT_CHANNELS,
        out_channels=resnets.RES2_OUT_CHANNELS,
        groups=resnets.NUM_GROUPS,
        width_per_group=resnets.WIDTH_PER_GROUP,
        stride_in_1x1=resnets.STRIDE_IN_1X1,
    )


def _backbone(model: Section) -> PyramidBackbone | VGGBackbone:
    if model.BACKBONE.CONV_BODY == VGG:
        return VGGBackbone(model.VGG.VGG16_OUT_CHANNELS)
    resnets, shape = model.RESNETS, resnet_shape(model)
    if model.BACKBONE.NORM == "group":
        norm = model.GROUP_NORM
        body = ResNet(shape, partial(group_norm, groups=norm.NUM_GROUPS, epsilon=norm.EPSILON))
    else:
        body = ResNet(shape, frozen=model.BACKBONE.FREEZE_CONV_BODY_AT)
    return PyramidBackbone(body, resnets.BACKBONE_OUT_CHANNELS, relu=model.FPN.USE_RELU)


def _rules(model: Section) -> FasterRCNNRules:
    rpn, heads = model.RPN, model.ROI_HEADS
    return FasterRCNNRules(
        train_proposals=_proposals(rpn, "TRAIN", per_batch=rpn.FPN_POST_NMS_PER_BATCH),
        test_proposals=_proposals(rpn, "TEST", per_batch=False),
        propose_true_boxes=model.ROI_RELATION_HEAD.ADD_GTBOX_TO_PROPOSAL_IN_TRAIN,
        detections=DetectionSelector(
            score_threshold=heads.SCORE_THRESH,
            nms_threshold=heads.NMS,
            per_class=heads.POST_NMS_PER_CLS_TOPN,
            per_image=heads.DETECTIONS_PER_IMG,
            one_per_proposal=heads.NMS_FILTER_DUPLICATES,
        ),
        rpn_loss=RPNLoss(
            Matcher(rpn.FG_IOU_THRESHOLD, rpn.BG_IOU_THRESHOLD, rescue=True),
            build_sampler(rpn),
            rpn.STRADDLE_THRESH,
        ),
        box_loss=BoxHeadLoss(
            Matcher(heads.FG_IOU_THRESHOLD, heads.BG_IOU_THRESHOLD), build_sampler(heads)
        ),
    )


def _proposals(rpn: Section, phase: str, *, per_batch: bool) -> ProposalSelector:
    before_nms, has_levels = rpn[f"PRE_NMS_TOP_N_{phase}"], len(rpn.ANCHOR_STRIDE) > 1
    return ProposalSelector(
        before_nms=before_nms,
        after_nms=rpn[f"POST_NMS_TOP_N_{phase}"],
        total=rpn[f"FPN_POST_NMS_TOP_N_{phase}"] if has_levels else before_nms,
        nms_threshold=rpn.NMS_THRESH,
        min_size=rpn.MIN_SIZE,
        per_batch=per_batch and has_levels,
    )
