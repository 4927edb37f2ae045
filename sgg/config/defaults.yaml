# Every setting that has an effect, as `KEY: default  # [role] meaning`. See roles.py for the roles.
TASK: ""  # [model] what `sgg train` trains: detection, relation, reid or retrieval; if empty, MODEL.RELATION_ON chooses relation or detection
SEED: 0  # [training] the seed of initialisation, data order, augmentation, sampling and dropout
DTYPE: float32  # [model] the precision: float32 (TF32 off), float16 (autocast, GPU only) or bfloat16 (autocast)
OUTPUT_DIR: .  # [runtime] the run folder, for checkpoints, logs and test results
GLOVE_DIR: .  # [training] the folder of `glove.6B.200d.txt`, or of the GloVe file for another EMBED_DIM; optional
DETECTED_SGG_DIR: .  # [runtime] the output folder of TEST.CUSTUM_EVAL

DATASETS:
  TRAIN: []  # [data] the training data: catalog names, or paths in any known format
  VAL: []  # [data] the validation data
  TEST: []  # [data] the test data, used after training and by `sgg test`
  UNLABELLED: []  # [data] in re-identification, crops that train the exemplar memory; their identities are ignored
  TO_TEST: null  # [data] the split that a test uses: train, val or test
  HOLD_OUT: 0.0  # [data] if TEST is empty, this share of TRAIN is held out for the test
  IMAGES: ""  # [data] the folder of the images, if they are not where the annotations say
  ENCODING: utf-8-sig  # [data] the encoding of text files; also --encoding
  DECIMAL: null  # [data] the decimal mark, "." or ",", for a CSV in which 1,234 is ambiguous; also --decimal
  VOCABULARY: ""  # [data] a vocabulary file; by default the class names come from the checkpoint or the data
  WITHOUT_PREDICATES: []  # [data] predicates whose relations are dropped from training and from the ground truth
  ALLOW_INVERTED_BOXES: false  # [data] true treats a box that ends before it starts as empty; false makes it an error
  DETECTIONS: []  # [data] graph files whose boxes, labels and scores replace the detector's output in SGDet
  CAPTIONS: ""  # [data] for retrieval, a file of image ids and captions; by default vg_capgraphs_anno.json in Visual Genome's folder
  VG_VAL_IMAGES: 5000  # [data] the size of Visual Genome's validation split, which is taken from the start of its training images

CACHE:  # the cache of a frozen detector's outputs, shared by every run that names the same folder
  DIR: ""  # [runtime] the folder of the detector cache; empty turns the cache off
  MAPS_GB: 0.0  # [runtime] the disk space for cached feature maps; detections are always cached

DATALOADER:
  NUM_WORKERS: 4  # [runtime] the number of loader processes, limited to one for each core
  SIZE_DIVISIBILITY: 0  # [model] a batch's height and width are padded to a multiple of this
  ASPECT_RATIO_GROUPING: true  # [training] make each training batch all landscape or all portrait

INPUT:
  MIN_SIZE_TRAIN: [800]  # [training] the shorter side of a training image; each image gets a random size from this list
  MAX_SIZE_TRAIN: 1333  # [training] the maximum longer side of a training image
  MIN_SIZE_TEST: 800  # [testing] the shorter side of an image in a test or a prediction
  MAX_SIZE_TEST: 1333  # [testing] the maximum longer side of an image in a test or a prediction
  TO_BGR255: true  # [detector] true is BGR from 0 to 255; false is RGB from 0 to 1
  PIXEL_MEAN: [102.9801, 115.9465, 122.7717]  # [detector] the mean that is subtracted from each channel
  PIXEL_STD: [1.0, 1.0, 1.0]  # [detector] the standard deviation that each channel is divided by
  HORIZONTAL_FLIP_PROB_TRAIN: 0.5  # [training] the probability of a horizontal flip; set 0 if predicates tell left from right
  VERTICAL_FLIP_PROB_TRAIN: 0.0  # [training] the probability of a vertical flip
  BRIGHTNESS: 0.0  # [training] the strength of brightness jitter
  CONTRAST: 0.0  # [training] the strength of contrast jitter
  SATURATION: 0.0  # [training] the strength of saturation jitter
  HUE: 0.0  # [training] the strength of hue jitter

MODEL:
  DEVICE: auto  # [runtime] the torch device; auto is CUDA if available, else the CPU
  WEIGHT: ""  # [training] the initial weights of training (a checkpoint, catalog://..., hf://...), or the checkpoint to test
  PRETRAINED_DETECTOR_CKPT: ""  # [training] the trained detector that relation training loads and freezes
  RELATION_ON: false  # [model] false trains or tests the detector alone
  ATTRIBUTE_ON: false  # [detector] also predict attributes, such as colours
  CLS_AGNOSTIC_BBOX_REG: false  # [detector] regress one box for all classes, instead of one for each class
  SYNC_BATCH_NORM: false  # [training] synchronise the trained batch norms across processes
  DETECTOR:
    NAME: FasterRCNN  # [detector] the detector's registered name
    OPTIONS: {}  # [detector] the detector's options
    RELABEL: false  # [detector] the relation head classifies external detections, and its scores are multiplied by the detector's
    RENAME: {}  # [detector] maps an external detector's class names to the data's names, as in {person: man}
  BACKBONE:
    CONV_BODY: R-50-FPN  # [detector] the backbone: a ResNet of some depth with a feature pyramid, or VGG
    NORM: frozen  # [detector] frozen is frozen batch norm; group is group norm, for training from random weights
    FREEZE_CONV_BODY_AT: 2  # [detector] freeze the stem and the stages before this one; nothing is frozen under group norm
  GROUP_NORM:
    NUM_GROUPS: 32  # [detector] the number of groups in each group norm
    EPSILON: 1.0e-05  # [detector] the epsilon of group norm
  RESNETS:
    STEM_OUT_CHANNELS: 64  # [detector] the width of the stem
    RES2_OUT_CHANNELS: 256  # [detector] the width of the first stage; each later stage doubles the width
    NUM_GROUPS: 1  # [detector] the groups of each 3x3 convolution; more than 1 makes a ResNeXt
    WIDTH_PER_GROUP: 64  # [detector] the width of each group in the first stage's bottlenecks
    STRIDE_IN_1X1: true  # [detector] true puts a bottleneck's stride in its first 1x1 convolution; false puts it in the 3x3
    BACKBONE_OUT_CHANNELS: 1024  # [detector] the width of the feature pyramid
  VGG:
    VGG16_OUT_CHANNELS: 512  # [detector] the width of VGG-16's feature map
  FPN:
    USE_RELU: false  # [detector] add a ReLU after each layer of the feature pyramid
  RPN:
    ANCHOR_SIZES: [32, 64, 128, 256, 512]  # [detector] an anchor size, or a list of sizes, for each pyramid level
    ANCHOR_STRIDE: [4, 8, 16, 32, 64]  # [detector] the distance in pixels between the anchors of each level
    ASPECT_RATIOS: [0.5, 1.0, 2.0]  # [detector] the anchors' aspect ratios, as height over width
    RPN_MID_CHANNEL: 512  # [detector] the width of the RPN's hidden layer
    PRE_NMS_TOP_N_TRAIN: 12000  # [detector] proposals of each level that enter NMS in training
    PRE_NMS_TOP_N_TEST: 6000  # [detector] proposals of each level that enter NMS in a test
    POST_NMS_TOP_N_TRAIN: 2000  # [detector] proposals of each level kept after NMS in training
    POST_NMS_TOP_N_TEST: 1000  # [detector] proposals of each level kept after NMS in a test
    FPN_POST_NMS_TOP_N_TRAIN: 2000  # [detector] proposals kept of all levels together in training
    FPN_POST_NMS_TOP_N_TEST: 2000  # [detector] proposals kept of all levels together in a test
    FPN_POST_NMS_PER_BATCH: true  # [detector] apply FPN_POST_NMS_TOP_N_TRAIN to the whole batch, instead of each image
    NMS_THRESH: 0.7  # [detector] the IoU threshold of the proposals' NMS
    MIN_SIZE: 0  # [detector] the minimum width and height of a proposal
    FG_IOU_THRESHOLD: 0.7  # [detector] an anchor is foreground at this IoU or above
    BG_IOU_THRESHOLD: 0.3  # [detector] an anchor is background below this IoU
    STRADDLE_THRESH: 0  # [detector] anchors that reach more than this many pixels outside the image are not trained on; -1 keeps all
    BATCH_SIZE_PER_IMAGE: 256  # [detector] anchors sampled from a training image
    POSITIVE_FRACTION: 0.5  # [detector] the maximum share of foreground among the sampled anchors
  ROI_HEADS:
    FG_IOU_THRESHOLD: 0.5  # [detector] a proposal is foreground at this IoU or above
    BG_IOU_THRESHOLD: 0.3  # [detector] a proposal is background below this IoU
    BATCH_SIZE_PER_IMAGE: 256  # [detector] proposals sampled from a training image
    POSITIVE_FRACTION: 0.25  # [detector] the maximum share of foreground among the sampled proposals
    BBOX_REG_WEIGHTS: [10.0, 10.0, 5.0, 5.0]  # [detector] the weights of the box regression targets x, y, width and height
    SCORE_THRESH: 0.01  # [detector] a detection must score above this
    NMS: 0.3  # [detector] the IoU threshold of NMS within a class
    POST_NMS_PER_CLS_TOPN: 300  # [detector] the maximum number of detections of each class
    DETECTIONS_PER_IMG: 256  # [detector] the maximum number of detections in an image
    NMS_FILTER_DUPLICATES: false  # [detector] keep only the best class of each proposal
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 14  # [detector] the output size of ROIAlign
    POOLER_SCALES: [0.25, 0.125, 0.0625, 0.03125]  # [detector] the scales of the feature maps that ROIAlign pools from
    POOLER_SAMPLING_RATIO: 0  # [detector] the sampling ratio of ROIAlign; 0 adapts it to the box's size
    MLP_HEAD_DIM: 2048  # [detector] the width of object and union features
  ROI_ATTRIBUTE_HEAD:
    ATTRIBUTE_LOSS_WEIGHT: 0.1  # [training] the weight of the attribute loss in detector training
    USE_BINARY_LOSS: true  # [detector] true is binary cross-entropy; false is a softmax over the attributes
    POS_WEIGHT: 5.0  # [training] the weight of positives in the detector's binary attribute loss
    ATTRIBUTE_BGFG_SAMPLE: true  # [training] train on a sample of the negatives
    ATTRIBUTE_BGFG_RATIO: 3  # [training] the number of sampled negatives for each positive
  ROI_RELATION_HEAD:
    PREDICTOR: MotifPredictor  # [model] the relation head's registered name
    OPTIONS: {}  # [model] the head's options, including those that have no key of their own
    USE_GT_BOX: true  # [model] give the model the ground-truth boxes; false is SGDet
    USE_GT_OBJECT_LABEL: false  # [model] with USE_GT_BOX, true is PredCls and false is SGCls
    EMBED_DIM: 200  # [model] the width of word vectors
    TEXT_MODEL: ""  # [training] a hub text model that gives word vectors when there is no GloVe file
    CONTEXT_HIDDEN_DIM: 512  # [model] the width of an object's context
    CONTEXT_POOLING_DIM: 4096  # [model] the width of a pair's features
    CONTEXT_OBJ_LAYER: 1  # [model] recurrent layers of the object context
    CONTEXT_REL_LAYER: 1  # [model] recurrent layers of the edge context
    CONTEXT_DROPOUT_RATE: 0.2  # [training] the dropout rate of the object and edge contexts
    POOLING_ALL_LEVELS: true  # [model] pool union boxes from every pyramid level
    PREDICT_USE_VISION: true  # [model] use the appearance of a pair's union box
    PREDICT_USE_BIAS: true  # [model] add the frequency table's logits
    FREQUENCY_SMOOTHING: 0.0  # [training] pseudo-counts added to each row of the frequency table
    LABEL_SMOOTHING_LOSS: false  # [training] use the original's label smoothing in the predicate loss
    BATCH_SIZE_PER_IMAGE: 64  # [training] pairs sampled from a training image
    POSITIVE_FRACTION: 0.25  # [training] the maximum share of related pairs among the sampled pairs
    NUM_SAMPLE_PER_GT_REL: 4  # [training] in SGDet, the maximum number of pairs sampled for one ground-truth relation
    REQUIRE_BOX_OVERLAP: true  # [training] in SGDet, train only on pairs whose boxes overlap
    ADD_GTBOX_TO_PROPOSAL_IN_TRAIN: false  # [detector] add the ground-truth boxes to the proposals, also in detector training
    DEBIAS:
      METHOD: none  # [model] the debiasing method's registered name
      OPTIONS: {}  # [model] the debiasing method's options
    TRANSFORMER:
      OBJ_LAYER: 4  # [model] layers of the object context
      REL_LAYER: 2  # [model] layers of the edge context
      NUM_HEAD: 8  # [model] the number of attention heads
      KEY_DIM: 64  # [model] the width of an attention head's keys
      VAL_DIM: 64  # [model] the width of an attention head's values
      INNER_DIM: 2048  # [model] the width of the feed-forward layers
      DROPOUT_RATE: 0.1  # [training] the dropout rate of each layer
    CAUSAL:
      CONTEXT_LAYER: motifs  # [model] the causal head's context encoder: motifs, vctree or vtranse
      FUSION_TYPE: sum  # [model] how the three branches' logits are fused: sum or gate
      EFFECT_TYPE: none  # [testing] the causal effect that a test ranks by: none, TDE, NIE or TE
      EFFECT_ANALYSIS: false  # [model] require the mean features in a checkpoint of the original
      SPATIAL_FOR_VISION: false  # [model] multiply a pair's context by an embedding of its boxes
      SEPARATE_SPATIAL: false  # [model] keep a pair's spatial features separate from its union box's appearance

SOLVER:
  OPTIMIZER: SGD  # [training] the optimizer: SGD or AdamW
  IMS_PER_BATCH: 16  # [training] the batch size, over all processes together
  ACCUMULATION_STEPS: 1  # [runtime] gradient accumulation: each process splits its share of a batch into this many parts
  BASE_LR: 0.002  # [training] the learning rate for one image; it is multiplied by IMS_PER_BATCH
  BIAS_LR_FACTOR: 2.0  # [training] multiplies the learning rate of biases
  MOMENTUM: 0.9  # [training] the momentum of SGD
  WEIGHT_DECAY: 0.0005  # [training] the weight decay of all parameters except biases
  WEIGHT_DECAY_BIAS: 0.0  # [training] the weight decay of biases
  GRAD_NORM_CLIP: 5.0  # [training] the maximum gradient norm in relation training; 0 turns clipping off
  DETECTOR_GRAD_NORM_CLIP: 0.0  # [training] the maximum gradient norm in detector training; 0 turns clipping off
  MAX_ITER: 40000  # [training] the number of training steps
  WARMUP_ITERS: 500  # [training] the number of warm-up steps
  WARMUP_FACTOR: 0.3333333333333333  # [training] warm-up starts at this fraction of the learning rate
  WARMUP_METHOD: linear  # [training] the shape of the warm-up: linear or constant
  STEPS: [30000]  # [training] the steps at which WarmupMultiStepLR multiplies the learning rate by GAMMA
  GAMMA: 0.1  # [training] the factor on the learning rate at each of STEPS
  SCHEDULE:
    TYPE: WarmupMultiStepLR  # [training] the learning-rate schedule: WarmupMultiStepLR, WarmupReduceLROnPlateau or WarmupCosineLR
    PATIENCE: 2  # [training] validations without improvement before the plateau schedule reduces the learning rate
    THRESHOLD: 0.0001  # [training] the minimum rise of the validation metric that counts as an improvement
    COOLDOWN: 1  # [training] validations that do not count after a reduction
    FACTOR: 0.5  # [training] each reduction multiplies the learning rate by this
    MAX_DECAY_STEP: 7  # [training] training stops early at this many reductions
  TO_VAL: true  # [training] validate during training
  PRE_VAL: true  # [training] validate once before the first step
  VAL_PERIOD: 2500  # [training] steps between validations
  LOG_PERIOD: 200  # [runtime] steps between lines of the log
  CHECKPOINT_PERIOD: 2500  # [runtime] steps between checkpoints
  KEEP_CHECKPOINTS: 3  # [runtime] the number of periodic checkpoints to keep; 0 keeps all
  UPDATE_SCHEDULE_DURING_LOAD: false  # [training] allow a run to resume with changed SOLVER settings
  TIMEOUT_MINUTES: 30.0  # [runtime] how long a training step waits for the other processes

REID:  # re-identification
  CROP_HEIGHT: 128  # [model] crops are resized to this height
  CROP_WIDTH: 64  # [model] crops are resized to this width
  LAST_STRIDE: 1  # [model] the stride of the ResNet's last stage, 1 or 2
  PROJECTION: 0  # [model] the width of a linear layer after pooling, which sets the embedding's size; 0 leaves the layer out
  HEAD_LR_FACTOR: 1.0  # [training] multiplies the learning rate of the layers after the ResNet
  CROPS_PER_IDENTITY: 4  # [training] K, in a batch of P identities with K crops each
  MAX_SHIFT: 5  # [training] a training crop moves by up to this many pixels along each axis
  ERASE_PROB_TRAIN: 0.5  # [training] the probability of random erasing
  CLASSIFIER: linear  # [training] the classifier of the identity loss: linear, or partial_fc for very many identities
  LABEL_SMOOTHING: 0.1  # [training] the label smoothing of the linear classifier
  TRIPLET_MARGIN: 0.3  # [training] the margin of the batch-hard triplet loss
  TRIPLET_WEIGHT: 1.0  # [training] the weight of the triplet loss; 0 turns it off
  TRIPLET_NORMALISED: false  # [training] true computes the triplet loss on unit embeddings; false uses the features before the last batch norm
  TIME_WINDOW: 0.0  # [testing] a track's crops less than this many seconds apart do not count as matches
  PARTIAL_FC:
    SAMPLE_RATE: 0.1  # [training] the share of the class centres that a step uses and updates
    SCALE: 64.0  # [training] the factor that turns cosines into logits
    MARGIN: 0.4  # [training] the margin that is subtracted from the target class's cosine (CosFace)
    ANGULAR: false  # [training] true adds the margin to the angle instead (ArcFace)
  MEMORY:
    LOSS_FRACTION: 0.3  # [training] the exemplar memory's share of the loss, when there are labelled crops too
    TEMPERATURE: 0.05  # [training] the softmax temperature of the memory's cosines
    MOMENTUM_PER_EPOCH: 0.01  # [training] the momentum of the memory's updates is this times the epoch, up to 0.6
    NEIGHBOURS: 6  # [training] the number of a crop's nearest rows that are also its targets
    NEIGHBOURS_FROM_EPOCH: 5  # [training] the first epoch that uses those neighbours, counted from 0

TEST:
  IMS_PER_BATCH: 8  # [runtime] the test batch size, over all processes together
  SAVE_PREDICTIONS: true  # [runtime] false writes only metrics.json, and no predictions.jsonl
  ZERO_SHOT_TRIPLETS: ""  # [testing] a file of zero-shot triplets; by default they are derived from DATASETS.TRAIN
  CUSTUM_EVAL: false  # [testing] write custom_prediction.json for the images of CUSTUM_PATH
  CUSTUM_PATH: .  # [testing] the images of CUSTUM_EVAL: a folder, or a JSON list of paths
  RELATION:
    IOU_THRESHOLD: 0.5  # [testing] the minimum IoU of a match
    LATER_NMS_PREDICTION_THRES: 0.3  # [testing] in SGDet, boxes that overlap this much get different labels
    REQUIRE_OVERLAP: true  # [testing] in SGDet, score only pairs whose boxes overlap
    NMS: 0.0  # [testing] the IoU threshold of relation NMS, which gives duplicate pairs different predicates; 0 turns it off
    PAIRS_PER_CHUNK: 512  # [runtime] the number of pairs scored at once, which bounds memory and changes no result; on a GPU, 16 times as many if they need no union features

PREDICT:  # the defaults of `sgg predict` and `sgg.load`; they apply to detections, and not to given boxes
  DETECTOR: ""  # [predict] the hub detector of a model that reads no pixels and accepts any label; "" is the head's default, which is DETR for LabelGeometryPredictor
  DETECTOR_SIZE: 512  # [predict] the shorter side of an image for that detector; null is the detector's default
  MIN_SCORE: 0.0  # [predict] the minimum score of a triplet that is kept; also --min-score
  MIN_OBJECT_SCORE: null  # [predict] the minimum score of an object; null is the detector's default; also --min-object-score
  SHOW_FROM: 0.0  # [predict] the minimum score of a triplet that `sgg predict` lists or draws; also --show-from
  MIN_ATTRIBUTE_SCORE: 0.5  # [predict] an attribute must score above this, on given boxes too; also --min-attribute-score
  TOP: 100  # [predict] the maximum number of triplets of an image, unless --top or --min-score is given
  MAX_PARTS: null  # [predict] the maximum number of part triplets in an image (see PARTS); null is no limit; also --max-parts
  PARTS: []  # [predict] the labels and predicates that make a triplet a part triplet, such as "leg of elephant"
  ONE_SUBJECT: []  # [predict] predicates, such as "wearing", for which an object has only one subject; --min-score 0 turns this rule off

RETRIEVAL:  # for TASK retrieval, in which the lengths and periods of SOLVER count epochs, except LOG_PERIOD
  EMBED_DIM: 512  # [model] the width of the name embeddings; a graph's code is twice as wide
  LOSS: triplet  # [training] the loss: triplet, as published, or contrastive, which needs far fewer captions
  MIN_OBJECT_SCORE: 0.1  # [model] the minimum score of an object that the model sees
  MIN_RELATION_SCORE: null  # [model] the minimum score of a pair's best predicate; null requires it to beat the background
  TEST_IMAGES: 5000  # [data] the size of the test set, which is the first captioned images of DATASETS.TEST
  VAL_IMAGES: 1000  # [data] the size of the validation set, which is the next images; the rest are trained on
  GALLERY_SIZES: [1000, 5000]  # [testing] the size of each gallery, which holds the first test images
  RANK_BY: both  # [testing] the method that ranks the gallery: model, search or both
