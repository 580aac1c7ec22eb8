/* Regard: fused scaled-dot-product attention. docs/c-api.md is the guide, docs/semantics.md the contract.
 *
 * A struct that begins with `struct_size` may grow in later releases. Zero it, set `struct_size` to its
 * sizeof, and fill in what you need: zero is every field's default.
 *
 * The caller owns all memory. No call allocates device memory or waits for a device, and every function
 * is safe from many threads. */
#ifndef REGARD_REGARD_H
#define REGARD_REGARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define REGARD_API __attribute__((visibility("default")))
#else
#define REGARD_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

typedef int32_t regard_status;
enum {
  REGARD_OK = 0,
  REGARD_INVALID_VALUE = 1, /* a bad shape, stride, device or option; nothing was written */
  REGARD_INVALID_TYPE = 2,  /* a bad element type; nothing was written */
  REGARD_UNSUPPORTED = 3,   /* a legal call that the named back end, or this build, cannot run */
  REGARD_OUT_OF_MEMORY = 4, /* host memory */
  REGARD_DEVICE_ERROR = 5,
  REGARD_INTERNAL_ERROR = 6
};

/* Why this thread's latest call failed. Valid until this thread's next failing call. */
REGARD_API const char* regard_last_error(void);

/* "major.minor.patch" */
REGARD_API const char* regard_version(void);

/* ---- Tensors ---- */

typedef int32_t regard_dtype;
enum {
  REGARD_ABSENT = 0, /* the tensor is not given */
  REGARD_FLOAT32 = 1,
  REGARD_FLOAT16 = 2,
  REGARD_BFLOAT16 = 3,
  REGARD_INT32 = 4,
  REGARD_INT64 = 5,
  REGARD_BOOL = 6,       /* one byte; any value but 0 is true */
  REGARD_FLOAT8_E4M3 = 7 /* the kind with no infinity, whose largest value is 448 */
};

enum { REGARD_MAX_RANK = 4 };

/* A strided view of the caller's memory. This struct never grows. */
typedef struct regard_tensor {
  void* data; /* element (0, 0, ...), aligned to the element size */
  regard_dtype dtype;
  int32_t rank;
  int64_t shape[REGARD_MAX_RANK];
  int64_t strides[REGARD_MAX_RANK]; /* in elements; negative is legal, and so is 0 in an input */
} regard_tensor;

typedef int32_t regard_device_type;
enum { REGARD_DEVICE_CPU = 0, REGARD_DEVICE_CUDA = 1, REGARD_DEVICE_HIP = 2 };

/* This struct never grows. */
typedef struct regard_device {
  regard_device_type type;
  int32_t index;
} regard_device;

/* ---- The problem ---- */

/* The order of the axes of q, k, v, out and their gradients: batch, sequence, head, dim, packed tokens. */
typedef int32_t regard_layout;
enum { REGARD_BSHD = 0, REGARD_BHSD = 1, REGARD_SBHD = 2, REGARD_THD = 3 };

/* Which key lies on query i's diagonal, for causal, window and ALiBi. */
typedef int32_t regard_align;
enum {
  REGARD_ALIGN_DEFAULT = 0,      /* bottom right, but an error where that is probably a mistake */
  REGARD_ALIGN_TOP_LEFT = 1,     /* key i */
  REGARD_ALIGN_BOTTOM_RIGHT = 2, /* key i + keys - queries, by each sequence's real lengths */
  REGARD_ALIGN_SHIFT = 3         /* key i + shift, for a block of a larger problem */
};

/* REGARD_PRECISION_8BIT lets Regard round 16-bit inputs to 8 bits, where that is faster. */
typedef int32_t regard_precision;
enum { REGARD_PRECISION_DEFAULT = 0, REGARD_PRECISION_8BIT = 1 };

/* A block of a block-sparse mask has this many queries, and as many keys. */
enum { REGARD_BLOCK_TOKENS = 128 };

/* The inputs and options, which forward and backward share. Only q, k and v are required. */
typedef struct regard_problem {
  size_t struct_size;
  regard_device device; /* where every tensor of the call lies */
  regard_layout layout;
  regard_align align;
  regard_tensor q, k, v;

  bool causal;
  bool deterministic; /* backward gives the same bits every time, as forward always does */
  bool has_scale, has_softcap, has_window_left, has_window_right; /* a value without its flag must be 0 */
  double scale;                                                   /* by default 1 / sqrt(dim) */
  double softcap;
  int64_t window_left, window_right; /* keys visible on each side of the diagonal */
  int64_t shift;                     /* with REGARD_ALIGN_SHIFT */

  regard_tensor mask;         /* bool; broadcasts to [b, h, sq, skv] */
  regard_tensor bias;         /* q's type or float32; broadcasts to [b, h, sq, skv] */
  regard_tensor alibi_slopes; /* [h] or [b, h] */
  regard_tensor sinks;        /* [h] */

  /* Index tensors: int32 or int64. */
  regard_tensor seqlens_q, seqlens_kv;         /* [b] */
  regard_tensor cu_seqlens_q, cu_seqlens_kv;   /* [b + 1], with REGARD_THD */
  regard_tensor segment_ids_q, segment_ids_kv; /* [b, s]; 0 is padding */
  regard_tensor segment_pos_q, segment_pos_kv; /* [b, s] */
  regard_tensor page_table;                    /* [b, pages]; k and v are [total, page size, heads, dim] */
  int64_t max_seqlen_q, max_seqlen_kv;         /* hints for the choice of kernel; 0 is no hint */

  double dropout_p;
  uint64_t dropout_seed, dropout_offset;
  regard_tensor rng_state;   /* int64 [2]: seed and offset, read on the device in place of the two above */
  int64_t dropout_origin[4]; /* added to (b, h, i, j), so that a shard drops what the whole would */

  /* The back end to use. With NULL it is the one that the variable REGARD_BACKEND names, or else the first
   * that can run the call. A named back end runs or fails. */
  const char* backend;

  /* The call has only some of a larger problem's keys, as in ring attention. Backward is then given the
   * larger problem's `out` and `stats`. */
  bool partial_keys;

  /* bool [b, m, m] or [m, m]: the tree mask of speculative decoding. In a sequence of up to m queries, whose
   * tokens are also its last keys, it says which of those keys each query sees. Forward only. */
  regard_tensor draft_mask;

  /* For k and v in e4m3, which are forward only: what their values are multiplied by. Each is float32,
   * broadcasts to [b, kv heads], and is 1 by default. */
  regard_tensor k_descale, v_descale;
  regard_tensor q_descale;    /* the same, for q in e4m3. Then k and v are e4m3 too, and out is bfloat16 */
  regard_precision precision; /* forward only */

  /* A block-sparse mask. A query sees only the blocks of keys that its own block's row lists. */
  regard_tensor block_indices;      /* [b or 1, h or 1, query blocks, n]: key blocks, rising, and then -1 */
  regard_tensor block_mask_indices; /* optional; the same shape. Each block's mask, or -1 where it is whole */
  regard_tensor block_masks;        /* with that: bool [masks, REGARD_BLOCK_TOKENS, REGARD_BLOCK_TOKENS] */

  /* float32; broadcasts to [b, h, sq + skv - 1]. Query i and key j get element j - i + sq - 1. */
  regard_tensor relative_bias;

  /* The text of a function that replaces each scaled dot product; see docs/score-functions.md. */
  const char* score_function;
  regard_tensor score_floats, score_integers; /* what the function may load: float32 [n], and indices [n] */
} regard_problem;

/* What forward writes and backward reads. */
typedef struct regard_outputs {
  size_t struct_size;
  regard_tensor out; /* q's type and layout, with v's head dim */
  regard_tensor lse; /* optional; float32 [b, h, sq], or [h, tokens] with REGARD_THD */
  /* Needed only for backward: float32, with lse's shape and a last axis of 2. For each query it holds a
   * value m near the largest score, and the sum of exp(score - m), the sink included. Both are 0 where lse
   * is -inf. */
  regard_tensor stats;
  regard_tensor max_scores; /* optional; as lse. Each query's largest visible score, without its sink */
} regard_outputs;

/* Each gradient has the shape and type of its tensor. Only the gradients that are given are computed. */
typedef struct regard_gradients {
  size_t struct_size;
  regard_tensor dout;                          /* read */
  regard_tensor dlse;                          /* read; optional */
  regard_tensor dq, dk, dv, dbias, dsinks;     /* written; optional */
  regard_tensor drelative_bias, dscore_floats; /* written; optional */
} regard_gradients;

/* For forward mode (a Jacobian-vector product): the tangents of the inputs and of the results. Each has the
 * shape and type of its tensor. */
typedef struct regard_tangents {
  size_t struct_size;
  regard_tensor tq, tk, tv, tbias, tsinks; /* read; one that is not given is 0 */
  regard_tensor tout, tlse;                /* written by REGARD_TANGENT, and read by REGARD_SECOND */
} regard_tangents;

/* ---- Running ---- */

enum { REGARD_WORKSPACE_ALIGNMENT = 16 };

typedef struct regard_execution {
  size_t struct_size;
  void* stream;    /* a cudaStream_t or hipStream_t */
  void* workspace; /* on the problem's device; it need not be initialised */
  size_t workspace_bytes;
  int64_t threads; /* on the CPU; 0 follows OpenMP, within a cgroup's CPU quota */
  /* Promises that the workspace is as an earlier forward run of the same plan left it, and that cu_seqlens
   * hold the same values. A GPU may then reuse that run's work list. Offsets that have changed are reported
   * as bad index values. */
  bool reuses_work_list;
} regard_execution;

/* `execution` may be NULL for all the defaults, if the call needs no workspace. */
REGARD_API regard_status regard_forward(const regard_problem* problem, const regard_outputs* outputs,
                                        const regard_execution* execution);
REGARD_API regard_status regard_backward(const regard_problem* problem, const regard_outputs* outputs,
                                         const regard_gradients* gradients,
                                         const regard_execution* execution);

/* A GPU finds a bad length, offset, page number or segment id only once it runs the call. It gives NaN to the
 * sequence at fault, and the next call on that device fails with REGARD_INVALID_VALUE and runs nothing. This
 * takes that error without making a call. It does not wait, so it knows only of work that has ended. */
REGARD_API regard_status regard_take_pending_error(regard_device device);

/* ---- Asking ----
 *
 * These describe backward where `gradients` is given, and forward where it is NULL. They read no tensor's
 * data: a pointer matters only by its alignment, and may be NULL, which counts as aligned. */

/* The description of a plan. The plan itself is a regard_plan_handle. */
typedef struct regard_plan {
  size_t struct_size;
  size_t workspace_bytes;
  char backend[32];
  char kernel[128]; /* for people to read */
  char copies[64];  /* the inputs that it first copies into the workspace, with commas between */
} regard_plan;

/* What the call would run, and the workspace that it needs. */
REGARD_API regard_status regard_get_plan(const regard_problem* problem, const regard_outputs* outputs,
                                         const regard_gradients* gradients, regard_plan* plan);

typedef int32_t regard_state;
enum {
  REGARD_CHOSEN = 0,    /* it would run the call */
  REGARD_ABLE = 1,      /* it could, but is passed over */
  REGARD_REFUSED = 2,   /* the call is beyond its limits */
  REGARD_NOT_BUILT = 3, /* its build switch is off */
  REGARD_NO_DEVICE = 4  /* this machine has nothing for it to run on */
};

typedef struct regard_verdict {
  size_t struct_size;
  regard_state state;
  char backend[32];
  char code[28];    /* with REGARD_REFUSED, a word for programs, such as "head_dim" */
  char reason[256]; /* unless chosen, a sentence with the limit and the actual value */
} regard_verdict;

/* Back ends are numbered from 0, whether built or not. */
REGARD_API int32_t regard_backend_count(void);

/* One back end's verdict on a call. It succeeds for every legal call, also where none would run it. */
REGARD_API regard_status regard_explain(const regard_problem* problem, const regard_outputs* outputs,
                                        const regard_gradients* gradients, int32_t backend,
                                        regard_verdict* verdict);

typedef struct regard_backend_info {
  size_t struct_size;
  regard_state state;   /* REGARD_ABLE, REGARD_NOT_BUILT or REGARD_NO_DEVICE */
  regard_device device; /* with REGARD_ABLE, the first device that it runs on */
  bool experimental;    /* it has not run on such hardware, and is chosen only on request */
  char name[35];
  char detail[256]; /* the device's name, or why there is none */
  /* Its kernel families on that device, with commas between. "name:variant" as a problem's `backend`
   * forces one. They are for tests, and differ between releases. */
  char variants[256];
} regard_backend_info;

REGARD_API regard_status regard_describe_backend(int32_t backend, regard_backend_info* info);

/* ---- Planning once ----
 *
 * regard_forward and regard_backward validate a call, choose its kernels and lay out its workspace each time.
 * A plan does that once, for any number of runs on any threads and streams. */

typedef int32_t regard_operation;
enum {
  REGARD_FORWARD = 1,
  REGARD_BACKWARD = 2,
  REGARD_TANGENT = 3, /* the forward-mode derivative. It also writes any outputs given, as forward does */
  REGARD_SECOND = 4   /* the second derivative: the gradients of dot(dout, tout) + dot(dlse, tlse) */
};

typedef struct regard_call {
  size_t struct_size;
  regard_operation operation;
  const regard_problem* problem;
  const regard_outputs* outputs;
  const regard_gradients* gradients; /* with REGARD_BACKWARD and REGARD_SECOND */
  const regard_tangents* tangents;   /* with REGARD_TANGENT and REGARD_SECOND */
} regard_call;

typedef struct regard_opaque_plan* regard_plan_handle;

/* Creating a plan reads no tensor's data. The caller may then free `call`, its structs and their strings. */
REGARD_API regard_status regard_plan_create(const regard_call* call, regard_plan_handle* plan);
REGARD_API regard_status regard_plan_describe(regard_plan_handle plan, regard_plan* description);

/* Whether regard_plan_create would now make the same plan for this call: it differs from the plan's only in
 * dropout's seed and offset, and in addresses that agree modulo REGARD_ALIGNMENT, and the environment
 * variables that steer the choice of kernels are as they were. A cache of plans asks this. */
enum { REGARD_ALIGNMENT = 16 };
REGARD_API bool regard_plan_fits(regard_plan_handle plan, const regard_call* call);

/* Runs a call that fits the plan, and refuses any other. A change of the environment does not matter here. */
REGARD_API regard_status regard_plan_run(regard_plan_handle plan, const regard_call* call,
                                         const regard_execution* execution);

/* It is safe to destroy a plan while work that it has queued is still running. NULL is ignored. */
REGARD_API void regard_plan_destroy(regard_plan_handle plan);

/* ---- Appending to a cache ---- */

/* New keys and values, and where they go. Only k, k_cache, and seqlens_kv or slots are required. */
typedef struct regard_append_call {
  size_t struct_size;
  regard_device device;
  regard_layout layout;     /* of k, v, q, q_out and a dense cache; with thd, a dense cache is bshd */
  bool interleaved;         /* rotary embedding pairs neighbouring columns, not columns n and n + pairs */
  bool q_at_first_position; /* all of a sequence's queries are rotated by its first new position */

  regard_tensor k, v;
  /* Written. They have k's type or e4m3. With page_table or slots they are [pages, page size, heads, dim]. */
  regard_tensor k_cache, v_cache;
  regard_tensor k_descale, v_descale; /* as in regard_problem: e4m3 holds the value over its descale */

  regard_tensor cu_seqlens; /* [b + 1], with REGARD_THD. Without it, each token is a sequence */
  regard_tensor seqlens_kv; /* [b]: the tokens that each sequence has cached, which the new ones follow */
  regard_tensor page_table; /* [b, pages] */
  /* In place of those two: [b, s], or [tokens]. Each is page * page size + row, or -1 to skip the token. */
  regard_tensor slots;

  regard_tensor cos, sin;  /* [positions, pairs], for rotary embedding of the first 2 * pairs columns */
  regard_tensor positions; /* [b]: the position of each first new token; by default seqlens_kv */
  regard_tensor q, q_out;  /* q_out is written: q after rotary embedding */

  /* Written; optional. seqlens_kv plus the new tokens. A GPU writes -1 for a sequence whose offsets,
   * length or position are bad. */
  regard_tensor new_seqlens_kv;
} regard_append_call;

/* An append needs no workspace. No tensor that it writes may overlap one that it reads. */
REGARD_API regard_status regard_append(const regard_append_call* call, const regard_execution* execution);

#ifdef __cplusplus
}
#endif

#endif
