"""The protobuf schema of Caffe 1.0's files, with Caffe's own field numbers and defaults."""

from singax.importers.protobuf.schema import Schema

_BLOBS = {
    "BlobShape": "1 dim int64[packed]",
    "BlobProto": """
        1 num int32; 2 channels int32; 3 height int32; 4 width int32; 5 data float[packed]
        6 diff float[packed]; 7 shape BlobShape; 8 double_data double[packed]
        9 double_diff double[packed]""",
    "Datum": """
        1 channels int32; 2 height int32; 3 width int32; 4 data bytes; 5 label int32
        6 float_data float[]; 7 encoded bool""",
}

_NETS = {
    "NetParameter": """
        1 name string; 2 layers V1LayerParameter[]; 3 input string[]; 4 input_dim int32[]
        5 force_backward bool; 6 state NetState; 7 debug_info bool; 8 input_shape BlobShape[]
        100 layer LayerParameter[]""",
    "NetState": "1 phase Phase = TEST; 2 level int32; 3 stage string[]",
    "NetStateRule": """
        1 phase Phase; 2 min_level int32; 3 max_level int32; 4 stage string[]; 5 not_stage string[]""",
    "LayerParameter": """
        1 name string; 2 type string; 3 bottom string[]; 4 top string[]; 5 loss_weight float[]
        6 param ParamSpec[]; 7 blobs BlobProto[]; 8 include NetStateRule[]; 9 exclude NetStateRule[]
        10 phase Phase; 11 propagate_down bool[]; 100 transform_param TransformationParameter
        101 loss_param LossParameter; 102 accuracy_param AccuracyParameter
        103 argmax_param ArgMaxParameter; 104 concat_param ConcatParameter
        105 contrastive_loss_param ContrastiveLossParameter
        106 convolution_param ConvolutionParameter; 107 data_param DataParameter
        108 dropout_param DropoutParameter; 109 dummy_data_param DummyDataParameter
        110 eltwise_param EltwiseParameter; 111 exp_param ExpParameter
        112 hdf5_data_param HDF5DataParameter; 113 hdf5_output_param HDF5OutputParameter
        114 hinge_loss_param HingeLossParameter; 115 image_data_param ImageDataParameter
        116 infogain_loss_param InfogainLossParameter; 117 inner_product_param InnerProductParameter
        118 lrn_param LRNParameter; 119 memory_data_param MemoryDataParameter
        120 mvn_param MVNParameter; 121 pooling_param PoolingParameter
        122 power_param PowerParameter; 123 relu_param ReLUParameter
        124 sigmoid_param SigmoidParameter; 125 softmax_param SoftmaxParameter
        126 slice_param SliceParameter; 127 tanh_param TanHParameter
        128 threshold_param ThresholdParameter; 129 window_data_param WindowDataParameter
        130 python_param PythonParameter; 131 prelu_param PReLUParameter; 132 spp_param SPPParameter
        133 reshape_param ReshapeParameter; 134 log_param LogParameter
        135 flatten_param FlattenParameter; 136 reduction_param ReductionParameter
        137 embed_param EmbedParameter; 138 tile_param TileParameter
        139 batch_norm_param BatchNormParameter; 140 elu_param ELUParameter
        141 bias_param BiasParameter; 142 scale_param ScaleParameter; 143 input_param InputParameter
        144 crop_param CropParameter; 145 parameter_param ParameterParameter
        146 recurrent_param RecurrentParameter""",
    "V1LayerParameter": """
        1 layer V0LayerParameter; 2 bottom string[]; 3 top string[]; 4 name string; 5 type word
        6 blobs BlobProto[]; 7 blobs_lr float[]; 8 weight_decay float[]
        9 concat_param ConcatParameter; 10 convolution_param ConvolutionParameter
        11 data_param DataParameter; 12 dropout_param DropoutParameter
        13 hdf5_data_param HDF5DataParameter; 14 hdf5_output_param HDF5OutputParameter
        15 image_data_param ImageDataParameter; 16 infogain_loss_param InfogainLossParameter
        17 inner_product_param InnerProductParameter; 18 lrn_param LRNParameter
        19 pooling_param PoolingParameter; 20 window_data_param WindowDataParameter
        21 power_param PowerParameter; 22 memory_data_param MemoryDataParameter
        23 argmax_param ArgMaxParameter; 24 eltwise_param EltwiseParameter
        25 threshold_param ThresholdParameter; 26 dummy_data_param DummyDataParameter
        27 accuracy_param AccuracyParameter; 29 hinge_loss_param HingeLossParameter
        30 relu_param ReLUParameter; 31 slice_param SliceParameter; 32 include NetStateRule[]
        33 exclude NetStateRule[]; 34 mvn_param MVNParameter; 35 loss_weight float[]
        36 transform_param TransformationParameter; 37 tanh_param TanHParameter
        38 sigmoid_param SigmoidParameter; 39 softmax_param SoftmaxParameter
        40 contrastive_loss_param ContrastiveLossParameter; 41 exp_param ExpParameter
        42 loss_param LossParameter; 1001 param string[]; 1002 blob_share_mode DimCheckMode[]""",
    "V0LayerParameter": "1 name string; 2 type string; 50 blobs BlobProto[]",
    "ParamSpec": """
        1 name string; 2 share_mode DimCheckMode; 3 lr_mult float = 1; 4 decay_mult float = 1""",
    "FillerParameter": """
        1 type string = constant; 2 value float; 3 min float; 4 max float = 1; 5 mean float
        6 std float = 1; 7 sparse int32 = -1; 8 variance_norm VarianceNorm""",
}

_SOLVERS = {
    "SolverParameter": """
        1 train_net string; 2 test_net string[]; 3 test_iter int32[]; 4 test_interval int32
        5 base_lr float; 6 display int32; 7 max_iter int32; 8 lr_policy string; 9 gamma float
        10 power float; 11 momentum float; 12 weight_decay float; 13 stepsize int32
        14 snapshot int32; 15 snapshot_prefix string; 16 snapshot_diff bool
        17 solver_mode SolverMode = GPU; 18 device_id int32; 19 test_compute_loss bool
        20 random_seed int64 = -1; 21 train_net_param NetParameter; 22 test_net_param NetParameter[]
        23 debug_info bool; 24 net string; 25 net_param NetParameter; 26 train_state NetState
        27 test_state NetState[]; 28 snapshot_after_train bool = true
        29 regularization_type string = L2; 30 solver_type SolverType; 31 delta float = 1e-08
        32 test_initialization bool = true; 33 average_loss int32 = 1; 34 stepvalue int32[]
        35 clip_gradients float = -1; 36 iter_size int32 = 1
        37 snapshot_format SnapshotFormat = BINARYPROTO; 38 rms_decay float = 0.99
        39 momentum2 float = 0.999; 40 type string = SGD; 41 layer_wise_reduce bool = true
        42 weights string[]""",
    "SolverState": """
        1 iter int32; 2 learned_net string; 3 history BlobProto[]; 4 current_step int32""",
}

_DATA_LAYERS = {
    "DataParameter": """
        1 source string; 2 scale float = 1; 3 mean_file string; 4 batch_size uint32
        5 crop_size uint32; 6 mirror bool; 7 rand_skip uint32; 8 backend DB
        9 force_encoded_color bool; 10 prefetch uint32 = 4""",
    "DummyDataParameter": """
        1 data_filler FillerParameter[]; 2 num uint32[]; 3 channels uint32[]; 4 height uint32[]
        5 width uint32[]; 6 shape BlobShape[]""",
    "HDF5DataParameter": "1 source string; 2 batch_size uint32; 3 shuffle bool",
    "HDF5OutputParameter": "1 file_name string",
    "ImageDataParameter": """
        1 source string; 2 scale float = 1; 3 mean_file string; 4 batch_size uint32 = 1
        5 crop_size uint32; 6 mirror bool; 7 rand_skip uint32; 8 shuffle bool; 9 new_height uint32
        10 new_width uint32; 11 is_color bool = true; 12 root_folder string""",
    "InputParameter": "1 shape BlobShape[]",
    "MemoryDataParameter": """
        1 batch_size uint32; 2 channels uint32; 3 height uint32; 4 width uint32""",
    "TransformationParameter": """
        1 scale float = 1; 2 mirror bool; 3 crop_size uint32; 4 mean_file string
        5 mean_value float[]; 6 force_color bool; 7 force_gray bool""",
    "WindowDataParameter": """
        1 source string; 2 scale float = 1; 3 mean_file string; 4 batch_size uint32
        5 crop_size uint32; 6 mirror bool; 7 fg_threshold float = 0.5; 8 bg_threshold float = 0.5
        9 fg_fraction float = 0.25; 10 context_pad uint32; 11 crop_mode string = warp
        12 cache_images bool; 13 root_folder string""",
}

_LAYERS = {
    "AccuracyParameter": "1 top_k uint32 = 1; 2 axis int32 = 1; 3 ignore_label int32",
    "ArgMaxParameter": "1 out_max_val bool; 2 top_k uint32 = 1; 3 axis int32",
    "BatchNormParameter": """
        1 use_global_stats bool; 2 moving_average_fraction float = 0.999; 3 eps float = 1e-05""",
    "BiasParameter": "1 axis int32 = 1; 2 num_axes int32 = 1; 3 filler FillerParameter",
    "ConcatParameter": "1 concat_dim uint32 = 1; 2 axis int32 = 1",
    "ContrastiveLossParameter": "1 margin float = 1; 2 legacy_version bool",
    "ConvolutionParameter": """
        1 num_output uint32; 2 bias_term bool = true; 3 pad uint32[]; 4 kernel_size uint32[]
        5 group uint32 = 1; 6 stride uint32[]; 7 weight_filler FillerParameter
        8 bias_filler FillerParameter; 9 pad_h uint32; 10 pad_w uint32; 11 kernel_h uint32
        12 kernel_w uint32; 13 stride_h uint32; 14 stride_w uint32; 15 engine Engine
        16 axis int32 = 1; 17 force_nd_im2col bool; 18 dilation uint32[]""",
    "CropParameter": "1 axis int32 = 2; 2 offset uint32[]",
    "DropoutParameter": "1 dropout_ratio float = 0.5",
    "ELUParameter": "1 alpha float = 1",
    "EltwiseParameter": """
        1 operation EltwiseOp = SUM; 2 coeff float[]; 3 stable_prod_grad bool = true""",
    "EmbedParameter": """
        1 num_output uint32; 2 input_dim uint32; 3 bias_term bool = true
        4 weight_filler FillerParameter; 5 bias_filler FillerParameter""",
    "ExpParameter": "1 base float = -1; 2 scale float = 1; 3 shift float",
    "FlattenParameter": "1 axis int32 = 1; 2 end_axis int32 = -1",
    "HingeLossParameter": "1 norm Norm",
    "InfogainLossParameter": "1 source string; 2 axis int32 = 1",
    "InnerProductParameter": """
        1 num_output uint32; 2 bias_term bool = true; 3 weight_filler FillerParameter
        4 bias_filler FillerParameter; 5 axis int32 = 1; 6 transpose bool""",
    "LRNParameter": """
        1 local_size uint32 = 5; 2 alpha float = 1; 3 beta float = 0.75; 4 norm_region NormRegion
        5 k float = 1; 6 engine Engine""",
    "LogParameter": "1 base float = -1; 2 scale float = 1; 3 shift float",
    "LossParameter": """
        1 ignore_label int32; 2 normalize bool; 3 normalization NormalizationMode = VALID""",
    "MVNParameter": "1 normalize_variance bool = true; 2 across_channels bool; 3 eps float = 1e-09",
    "PReLUParameter": "1 filler FillerParameter; 2 channel_shared bool",
    "ParameterParameter": "1 shape BlobShape",
    "PoolingParameter": """
        1 pool PoolMethod; 2 kernel_size uint32; 3 stride uint32 = 1; 4 pad uint32
        5 kernel_h uint32; 6 kernel_w uint32; 7 stride_h uint32; 8 stride_w uint32; 9 pad_h uint32
        10 pad_w uint32; 11 engine Engine; 12 global_pooling bool""",
    "PowerParameter": "1 power float = 1; 2 scale float = 1; 3 shift float",
    "PythonParameter": """
        1 module string; 2 layer string; 3 param_str string; 4 share_in_parallel bool""",
    "ReLUParameter": "1 negative_slope float; 2 engine Engine",
    "RecurrentParameter": """
        1 num_output uint32; 2 weight_filler FillerParameter; 3 bias_filler FillerParameter
        4 debug_info bool; 5 expose_hidden bool""",
    "ReductionParameter": "1 operation ReductionOp; 2 axis int32; 3 coeff float = 1",
    "ReshapeParameter": "1 shape BlobShape; 2 axis int32; 3 num_axes int32 = -1",
    "SPPParameter": "1 pyramid_height uint32; 2 pool PoolMethod; 6 engine Engine",
    "ScaleParameter": """
        1 axis int32 = 1; 2 num_axes int32 = 1; 3 filler FillerParameter; 4 bias_term bool
        5 bias_filler FillerParameter""",
    "SigmoidParameter": "1 engine Engine",
    "SliceParameter": "1 slice_dim uint32 = 1; 2 slice_point uint32[]; 3 axis int32 = 1",
    "SoftmaxParameter": "1 engine Engine; 2 axis int32 = 1",
    "TanHParameter": "1 engine Engine",
    "ThresholdParameter": "1 threshold float",
    "TileParameter": "1 axis int32 = 1; 2 tiles int32",
}

_ENUMS = {
    "DB": "LEVELDB LMDB",
    "DimCheckMode": "STRICT PERMISSIVE",
    "EltwiseOp": "PROD SUM MAX",
    "Engine": "DEFAULT CAFFE CUDNN",
    "Norm": "L1=1 L2",
    "NormRegion": "ACROSS_CHANNELS WITHIN_CHANNEL",
    "NormalizationMode": "FULL VALID BATCH_SIZE NONE",
    "Phase": "TRAIN TEST",
    "PoolMethod": "MAX AVE STOCHASTIC",
    "ReductionOp": "SUM=1 ASUM SUMSQ MEAN",
    "SnapshotFormat": "HDF5 BINARYPROTO",
    "SolverMode": "CPU GPU",
    "SolverType": "SGD NESTEROV ADAGRAD RMSPROP ADADELTA ADAM",
    "VarianceNorm": "FAN_IN FAN_OUT AVERAGE",
}

SCHEMA = Schema(_BLOBS | _NETS | _SOLVERS | _DATA_LAYERS | _LAYERS, _ENUMS)
