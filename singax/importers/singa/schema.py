"""The protobuf schema of SINGA 0.1 to 0.3. One serves all three dialects: no name changed meaning.

Enums are declared as words, which `read_enum` interprets, since the dialects quote some and spell
others differently.
"""

from collections.abc import Mapping
from typing import TypeVar

from singax.base.errors import InputError, suggest
from singax.importers.protobuf.message import Message
from singax.importers.protobuf.schema import Schema

T = TypeVar("T")

_INIT = "value float = 1; mean float; std float = 1; low float = -1; high float = 1"
_CHANGES = """
    fixedstep_conf Change; step_conf Change; linear_conf Change; exponential_conf Change
    inverse_conf Change; inverset_conf Change"""
_WINDOW = "kernel int32; pad int32; stride int32; " + "; ".join(
    f"{key}_{axis} int32" for key in ("kernel", "pad", "stride") for axis in "xy"
)

# In each message, what only the earlier dialects have comes after the blank line.
_TEXT = {
    "Job": """
        name string; neuralnet Net; train_one_batch Algorithm; updater Updater; cluster Cluster
        train_steps int32; disp_freq int32; disp_after int32; gpu int32[]
        test_steps int32; test_freq int32; test_after int32
        validate_steps int32; validate_freq int32; validate_after int32
        checkpoint_freq int32; checkpoint_after int32; checkpoint_path string[]
        warmup_steps int32; debug bool; reset_param_version bool; num_openblas_threads int32
        resume bool; step int32; id int32

        model Job; alg word; cd_conf Divergence; checkpoint string[]; prefetch bool
        display_frequency int32; display_after int32; display_after_steps int32
        test_frequency int32; test_after_steps int32
        checkpoint_frequency int32; checkpoint_after_steps int32
        validation_steps int32; validation_frequency int32; validation_after int32
        validation_after_steps int32; valid_steps int32; valid_freq int32; valid_after int32""",
    "Algorithm": "alg word = kBP; user_alg string; cd_conf Divergence",
    "Divergence": "cd_k int32 = 1",
    "Cluster": """
        nworker_groups int32 = 1; nserver_groups int32 = 1; nworkers_per_group int32 = 1
        nservers_per_group int32 = 1; nworkers_per_procs int32; nservers_per_procs int32
        workspace string; server_worker_separate bool; sync_freq int32 = 1; share_memory bool
        start_port int32; poll_time int32

        hostfile string; log_dir string; zookeeper_host string; server_update bool; bandwidth int32
        stub_timeout int32; worker_timeout int32; server_timeout int32""",
    "Updater": f"""
        type word = kSGD; user_type string; learning_rate Rate; momentum float; weight_decay float
        delta float = 1e-8; clip_low float; clip_high float
        rmsprop_conf Decay; adadelta_conf Decay; adam_conf Betas; adammax_conf Betas

        lr_change word; base_lr float; {_CHANGES}
        learning_rate_change_method word; base_learning_rate float; final_learning_rate float
        learning_rate_change_frequency int32; gamma float; pow float; step int32[]; step_lr float[]
        rho float; param_type string""",
    "Decay": "rho float = 0.9",
    "Betas": "beta1 float = 0.9; beta2 float = 0.999",
    "Rate": f"type word = kFixed; user_type string; base_lr float = 0.01; {_CHANGES}",
    "Change": """
        change_freq int32; gamma float = 1; pow float; final_lr float
        step int32[]; step_lr float[]""",
    "Net": """
        layer Layer[]; partition_dim int32; unroll_len int32 = 1

        partition_type word""",
    "Layer": """
        name string; type word = kUserLayer; user_type string; srclayers string[]; param Param[]
        include word[]; exclude word[]; share_src_blobs bool; partition_dim int32; location int32
        unroll_len int32; unroll_conn_type word[]; shift int32[]
        store_conf Store; prefetch_conf Prefetch; sharddata_conf Shard; lmdbdata_conf Shard
        mnist_conf Mnist; rgbimage_conf Image; char_rnn_conf Characters; onehot_conf OneHot
        activation_conf Activation; convolution_conf Convolution; dropout_conf Dropout
        dummy_conf Dummy; innerproduct_conf InnerProduct; lrn_conf Lrn; pooling_conf Pooling
        rbm_conf Rbm; relu_conf Relu; softmax_conf Softmax; gru_conf Gru; embedding_conf Embedding
        softmaxloss_conf SoftmaxLoss; argsort_conf ArgSort; bm_conf Empty
        concate_conf Concate; slice_conf Slice; split_conf Split

        partition_id int32; locationid int32; partition_type word; sublayers Layer[]
        datablob string; tanh_conf Tanh; tanh_param Tanh; data_param Shard; mnist_param Mnist
        rgbimage_param Image; convolution_param Convolution; dropout_param Dropout
        inner_product_param InnerProduct; lrn_param Lrn; pooling_param Pooling; relu_param Relu
        softmaxloss_param SoftmaxLoss; concate_param Concate; slice_param Slice; split_param Split
        rbmvis_conf Rbm; rbmhid_conf Rbm""",
    "Param": f"""
        name string; type word = kParam; user_type string; init Init; share_from string
        lr_scale float = 1; wd_scale float = 1

        init_method word; {_INIT}; split_threshold int32
        learning_rate_multiplier float; weight_decay_multiplier float""",
    "Init": f"type word = kGaussian; user_type string; {_INIT}",
    "Store": """
        backend string; path string; separator string = ","; batchsize int32 = 1; shape int32[]
        mean_file string; std_file string; mean_value float; std_value float = 1
        encoded bool; random_skip int32; has_label bool = true; prefetching bool""",
    "Prefetch": "sublayers Layer[]",
    "Shard": "path string; batchsize int32; random_skip int32",
    "Mnist": """
        norm_a float = 1; norm_b float; kernel int32; sigma float; alpha float; beta float
        gamma float; resize int32; elastic_freq int32""",
    "Image": "scale float = 1; cropsize int32; mirror bool; meanfile string",
    "Characters": "path string; vocab_path string; unroll_len int32 = 50; batchsize int32 = 1",
    "OneHot": "vocab_size int32",
    "Activation": "type word = RELU",
    "Convolution": f"num_filters int32; {_WINDOW}; bias_term bool; workspace_byte_limit int32",
    "Pooling": f"pool word = MAX; {_WINDOW}",
    "Dropout": "dropout_ratio float = 0.5",
    "Dummy": "input bool; output bool; shape int32[]",
    "InnerProduct": "num_output int32; bias_term bool; transpose bool",
    "Lrn": """
        local_size int32 = 5; alpha float = 1; beta float = 0.75; knorm float = 1
        norm_region word = ACROSS_CHANNELS""",
    "Rbm": "hdim int32; num_output int32; hid_dim int32; bias_term bool; gaussian bool",
    "Relu": "negative_slope float",
    "Tanh": "outer_scale float; inner_scale float",
    "Softmax": "num_softmax_per_instance int32",
    "Gru": "dim_hidden int32; bias_term bool",
    "Embedding": "vocab_size int32; feature_dim int32 = 100",
    "SoftmaxLoss": "topk int32 = 1; scale float = 1",
    "ArgSort": "topk int32 = 1",
    "Concate": "concate_dim int32; num_concates int32; concate_dimension int32; concate_num int32",
    "Slice": "slice_dim int32; num_slices int32; slice_dimension int32; slice_num int32",
    "Split": "num_splits int32; split_num int32",
    "Empty": "",
}


def _numbered(fields: str) -> str:
    """Number field declarations in order. Text needs no true numbers, and SINGA's kept changing."""
    declared = filter(str.strip, fields.replace("\n", ";").split(";"))
    return ";".join(f"{number} {field}" for number, field in enumerate(declared, 1))


SCHEMA = Schema(
    {name: _numbered(fields) for name, fields in _TEXT.items()}
    | {
        "Checkpoint": "2 id int32[]; 3 version int32[]; 4 name bytes[]; 5 blob Blob[]",
        "Blob": "1 shape int32[]; 2 data float[packed]",
    }
)


def lookup_enum(word: str, names: Mapping[str, T]) -> T | None:
    """The value that ``names`` has for an enum's word, in any letter case, or None."""
    return next((value for name, value in names.items() if name.lower() == word.lower()), None)


def read_enum(message: Message, field: str, names: Mapping[str, T], index: int = 0) -> T:
    """The value that ``names`` has for the word in an enum field. An unknown word raises."""
    word = message[field] if isinstance(message[field], str) else message[field][index]
    if (value := lookup_enum(word, names)) is None:
        cause = f'{field} "{word[:60]}" is not supported'
        raise InputError(cause, message.at(field, index), hint=suggest(word, names))
    return value
