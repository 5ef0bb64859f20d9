// The part of ggml's API that we call. The build checks each line against ggml's own headers.
// It fills in each `= ...` from them.

enum ggml_type { GGML_TYPE_F32 = 0, GGML_TYPE_F16 = 1, GGML_TYPE_I32 = 26, GGML_TYPE_I64 = 27, GGML_TYPE_COUNT = ... };
enum ggml_op { GGML_OP_NONE = 0 };
enum ggml_prec { GGML_PREC_F32 = 10, GGML_PREC_BF16 = 15, GGML_PREC_Q8 = 30 };
enum ggml_op_hint { GGML_HINT_SRC0_IS_HADAMARD = 1 };
enum ggml_status { GGML_STATUS_FAILED = -1, GGML_STATUS_SUCCESS = 0, GGML_STATUS_ABORTED = 1 };
enum ggml_log_level { GGML_LOG_LEVEL_WARN = 3, GGML_LOG_LEVEL_ERROR = 4 };
enum ggml_sched_priority { GGML_SCHED_PRIO_LOW = -1 };
enum ggml_backend_dev_type { GGML_BACKEND_DEVICE_TYPE_CPU = 0, GGML_BACKEND_DEVICE_TYPE_IGPU = 2, GGML_BACKEND_DEVICE_TYPE_ACCEL = 3 };
enum ggml_backend_meta_split_axis { GGML_BACKEND_SPLIT_AXIS_0 = 0, GGML_BACKEND_SPLIT_AXIS_1 = 1, GGML_BACKEND_SPLIT_AXIS_2 = 2, GGML_BACKEND_SPLIT_AXIS_MIRRORED = 10 };
enum ggml_numa_strategy { GGML_NUMA_STRATEGY_DISTRIBUTE = 1, GGML_NUMA_STRATEGY_ISOLATE = 2, GGML_NUMA_STRATEGY_NUMACTL = 3 };
enum ggml_backend_buffer_usage { GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1 };
enum rpc_protocol { RPC_PROTO_MAJOR_VERSION = ..., RPC_PROTO_MINOR_VERSION = ..., RPC_PROTO_PATCH_VERSION = ... };

typedef struct ggml_backend * ggml_backend_t;
typedef struct ggml_backend_buffer * ggml_backend_buffer_t;
typedef struct ggml_backend_buffer_type * ggml_backend_buffer_type_t;
typedef struct ggml_backend_device * ggml_backend_dev_t;
typedef struct ggml_backend_reg * ggml_backend_reg_t;
typedef struct ggml_backend_sched * ggml_backend_sched_t;
typedef struct ggml_threadpool * ggml_threadpool_t;

struct ggml_init_params {
    size_t mem_size;
    void * mem_buffer;
    bool no_alloc;
};

struct ggml_tensor {
    enum ggml_type type;
    struct ggml_backend_buffer * buffer;
    int64_t ne[4];
    size_t nb[4];
    enum ggml_op op;
    int32_t op_params[16];
    int32_t flags;
    struct ggml_tensor * src[10];
    struct ggml_tensor * view_src;
    size_t view_offs;
    void * data;
    char name[64];
    void * extra;
    char padding[8];
};

struct ggml_type_traits {
    const char * type_name;
    int64_t blck_size;
    int64_t blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    void (* to_float)(const void *, float *, int64_t);
    void (* from_float_ref)(const float *, void *, int64_t);
};

struct ggml_threadpool_params {
    bool cpumask[512];
    int n_threads;
    enum ggml_sched_priority prio;
    uint32_t poll;
    bool strict_cpu;
    bool paused;
};

struct ggml_backend_feature {
    const char * name;
    const char * value;
};

struct ggml_backend_dev_caps {
    bool async;
    bool host_buffer;
    bool buffer_from_host_ptr;
    bool events;
    bool mmap_support;
};

struct ggml_backend_dev_props {
    const char * name;
    const char * description;
    size_t memory_free;
    size_t memory_total;
    enum ggml_backend_dev_type type;
    const char * device_id;
    struct ggml_backend_dev_caps caps;
};

struct ggml_backend_meta_split_state {
    enum ggml_backend_meta_split_axis axis;
    int64_t ne[256];
    uint32_t nr[16];
    uint32_t n_segments;
};

typedef struct ggml_backend_meta_split_state (* ggml_backend_meta_get_split_state_t)(const struct ggml_tensor *, void *);
typedef bool (* ggml_abort_callback)(void *);
typedef void (* ggml_custom_op_t)(struct ggml_tensor *, int, int, void *);
typedef void (* ggml_log_callback)(enum ggml_log_level, const char *, void *);

// Functions that a backend hands out by name.
typedef void (* ggml_backend_set_n_threads_t)(ggml_backend_t, int);
typedef void (* ggml_backend_set_abort_callback_t)(ggml_backend_t, ggml_abort_callback, void *);
typedef ggml_backend_buffer_type_t * (* ggml_backend_dev_get_extra_bufts_t)(ggml_backend_dev_t);
typedef struct ggml_backend_feature * (* ggml_backend_get_features_t)(ggml_backend_reg_t);
typedef ggml_threadpool_t (* ggml_threadpool_new_t)(struct ggml_threadpool_params *);
typedef void (* ggml_threadpool_free_t)(ggml_threadpool_t);
typedef void (* ggml_backend_cpu_set_threadpool_t)(ggml_backend_t, ggml_threadpool_t);
typedef void (* ggml_backend_cpu_numa_init_t)(enum ggml_numa_strategy);
typedef ggml_backend_buffer_type_t (* ggml_backend_split_buffer_type_t)(int, const float *);
typedef ggml_backend_reg_t (* ggml_backend_rpc_add_server_t)(const char *);
typedef void (* ggml_backend_rpc_start_server_t)(const char *, const char *, size_t, size_t, ggml_backend_dev_t *);

// Exported by each backend's library.
int ggml_backend_score(void);

const char * ggml_version(void);
void ggml_log_set(ggml_log_callback, void *);
void ggml_threadpool_params_init(struct ggml_threadpool_params *, int);

// Types
const struct ggml_type_traits * ggml_get_type_traits(enum ggml_type);
bool ggml_quantize_requires_imatrix(enum ggml_type);
size_t ggml_quantize_chunk(enum ggml_type, const float *, void *, int64_t, int64_t, int64_t, const float *);

// Contexts, tensors and graphs
struct ggml_context * ggml_init(struct ggml_init_params);
void ggml_free(struct ggml_context *);
bool ggml_get_no_alloc(struct ggml_context *);
void ggml_set_no_alloc(struct ggml_context *, bool);
size_t ggml_used_mem(const struct ggml_context *);
struct ggml_tensor * ggml_get_first_tensor(const struct ggml_context *);
size_t ggml_tensor_overhead(void);
size_t ggml_graph_overhead_custom(size_t, bool);
size_t ggml_nbytes(const struct ggml_tensor *);
bool ggml_is_contiguous(const struct ggml_tensor *);
const char * ggml_op_desc(const struct ggml_tensor *);
void ggml_set_input(struct ggml_tensor *);
void ggml_set_output(struct ggml_tensor *);
struct ggml_tensor * ggml_set_name(struct ggml_tensor *, const char *);
struct ggml_tensor * ggml_new_tensor_4d(struct ggml_context *, enum ggml_type, int64_t, int64_t, int64_t, int64_t);
struct ggml_cgraph * ggml_new_graph_custom(struct ggml_context *, size_t, bool);
void ggml_build_forward_expand(struct ggml_cgraph *, struct ggml_tensor *);
int ggml_graph_n_nodes(struct ggml_cgraph *);
struct ggml_tensor ** ggml_graph_nodes(struct ggml_cgraph *);

// Operations
struct ggml_tensor * ggml_add(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_mul(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_scale(struct ggml_context *, struct ggml_tensor *, float);
struct ggml_tensor * ggml_rms_norm(struct ggml_context *, struct ggml_tensor *, float);
struct ggml_tensor * ggml_swiglu_split(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_mul_mat(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_get_rows(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_get_rows_back(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_set_rows(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_cont(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_repeat_back(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_reshape_4d(struct ggml_context *, struct ggml_tensor *, int64_t, int64_t, int64_t, int64_t);
struct ggml_tensor * ggml_view_4d(struct ggml_context *, struct ggml_tensor *, int64_t, int64_t, int64_t, int64_t, size_t, size_t, size_t, size_t);
struct ggml_tensor * ggml_permute(struct ggml_context *, struct ggml_tensor *, int, int, int, int);
struct ggml_tensor * ggml_soft_max_ext(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, float, float);
struct ggml_tensor * ggml_rope_ext(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, int, int, int, float, float, float, float, float, float);
struct ggml_tensor * ggml_flash_attn_ext(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, float, float, float);
struct ggml_tensor * ggml_flash_attn_ext_rows(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, float, float, float);
bool ggml_prec_set_acc(struct ggml_tensor *, enum ggml_prec);
void ggml_mul_mat_set_hint(struct ggml_tensor *, enum ggml_op_hint);
bool ggml_prec_set_src(struct ggml_tensor *, enum ggml_prec, int);
void ggml_flash_attn_ext_add_sinks(struct ggml_tensor *, struct ggml_tensor *);
void ggml_soft_max_add_sinks(struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_tanh(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_sigmoid(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_silu(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_softplus(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_gelu_erf(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_transpose(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_norm(struct ggml_context *, struct ggml_tensor *, float);
struct ggml_tensor * ggml_concat(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, int);
struct ggml_tensor * ggml_rwkv_wkv6(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_rwkv_wkv7(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_ssm_conv(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_gated_delta_net(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, int64_t);
struct ggml_tensor * ggml_cast(struct ggml_context *, struct ggml_tensor *, enum ggml_type);
struct ggml_tensor * ggml_argsort_top_k(struct ggml_context *, struct ggml_tensor *, int);
struct ggml_tensor * ggml_top_k(struct ggml_context *, struct ggml_tensor *, int);
struct ggml_tensor * ggml_sum_rows(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_mul_mat_id(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_relu(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_gelu(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_soft_max(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_div(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_geglu_split(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_geglu_erf_split(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_add_id(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_ssm_scan(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, int64_t);
struct ggml_tensor * ggml_swiglu_oai(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, float, float);
struct ggml_tensor * ggml_scale_bias(struct ggml_context *, struct ggml_tensor *, float, float);
struct ggml_tensor * ggml_repeat_4d(struct ggml_context *, struct ggml_tensor *, int64_t, int64_t, int64_t, int64_t);
struct ggml_tensor * ggml_sub(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_fill(struct ggml_context *, struct ggml_tensor *, float);
struct ggml_tensor * ggml_clamp(struct ggml_context *, struct ggml_tensor *, float, float);
struct ggml_tensor * ggml_abs(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_cos(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_cumsum(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_elu(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_exp(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_expm1(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_floor(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_log(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_sin(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_sqrt(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_step(struct ggml_context *, struct ggml_tensor *);
struct ggml_tensor * ggml_dsv4_hc_comb(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, float, int32_t);
struct ggml_tensor * ggml_dsv4_hc_pre(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_dsv4_hc_post(struct ggml_context *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *, struct ggml_tensor *);
struct ggml_tensor * ggml_custom_4d(struct ggml_context *, enum ggml_type, int64_t, int64_t, int64_t, int64_t, struct ggml_tensor **, int, ggml_custom_op_t, int, void *);

// Backends and devices
ggml_backend_reg_t ggml_backend_load(const char *);
size_t ggml_backend_reg_dev_count(ggml_backend_reg_t);
ggml_backend_dev_t ggml_backend_reg_dev_get(ggml_backend_reg_t, size_t);
void * ggml_backend_reg_get_proc_address(ggml_backend_reg_t, const char *);
const char * ggml_backend_dev_name(ggml_backend_dev_t);
const char * ggml_backend_dev_description(ggml_backend_dev_t);
enum ggml_backend_dev_type ggml_backend_dev_type(ggml_backend_dev_t);
void ggml_backend_dev_get_props(ggml_backend_dev_t, struct ggml_backend_dev_props *);
void ggml_backend_dev_memory(ggml_backend_dev_t, size_t *, size_t *);
ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t, const char *);
ggml_backend_buffer_type_t ggml_backend_dev_buffer_type(ggml_backend_dev_t);
ggml_backend_buffer_type_t ggml_backend_dev_host_buffer_type(ggml_backend_dev_t);
bool ggml_backend_dev_supports_op(ggml_backend_dev_t, const struct ggml_tensor *);
bool ggml_backend_dev_offload_op(ggml_backend_dev_t, const struct ggml_tensor *);
ggml_backend_dev_t ggml_backend_meta_device(ggml_backend_dev_t *, size_t, ggml_backend_meta_get_split_state_t, void *);
void ggml_backend_synchronize(ggml_backend_t);
void ggml_backend_free(ggml_backend_t);

// Buffers
const char * ggml_backend_buft_name(ggml_backend_buffer_type_t);
ggml_backend_buffer_t ggml_backend_buft_alloc_buffer(ggml_backend_buffer_type_t, size_t);
ggml_backend_buffer_t ggml_backend_cpu_buffer_from_ptr(void *, size_t);
ggml_backend_buffer_t ggml_backend_alloc_ctx_tensors_from_buft(struct ggml_context *, ggml_backend_buffer_type_t);
ggml_backend_buffer_t ggml_backend_dev_buffer_from_host_ptr(ggml_backend_dev_t, void *, size_t, size_t);
size_t ggml_backend_buffer_get_size(ggml_backend_buffer_t);
size_t ggml_backend_buffer_get_alloc_size(ggml_backend_buffer_t, const struct ggml_tensor *);
void ggml_backend_buffer_set_usage(ggml_backend_buffer_t, enum ggml_backend_buffer_usage);
void ggml_backend_buffer_clear(ggml_backend_buffer_t, uint8_t);
void ggml_backend_buffer_free(ggml_backend_buffer_t);
enum ggml_status ggml_backend_tensor_alloc(ggml_backend_buffer_t, struct ggml_tensor *, void *);
void ggml_backend_tensor_set(struct ggml_tensor *, const void *, size_t, size_t);
void ggml_backend_tensor_get(const struct ggml_tensor *, void *, size_t, size_t);

// The graph scheduler
ggml_backend_sched_t ggml_backend_sched_new(ggml_backend_t *, ggml_backend_buffer_type_t *, int, size_t, bool, bool);
void ggml_backend_sched_free(ggml_backend_sched_t);
void ggml_backend_sched_reset(ggml_backend_sched_t);
void ggml_backend_sched_set_tensor_backend(ggml_backend_sched_t, struct ggml_tensor *, ggml_backend_t);
ggml_backend_t ggml_backend_sched_get_tensor_backend(ggml_backend_sched_t, struct ggml_tensor *);
size_t ggml_backend_sched_get_buffer_size(ggml_backend_sched_t, ggml_backend_t);
void ggml_backend_sched_reserve_size(ggml_backend_sched_t, struct ggml_cgraph *, size_t *);
bool ggml_backend_sched_reserve(ggml_backend_sched_t, struct ggml_cgraph *);
bool ggml_backend_sched_alloc_graph(ggml_backend_sched_t, struct ggml_cgraph *);
enum ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t, struct ggml_cgraph *);
