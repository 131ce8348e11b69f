// Every kernel, compiled as one module. Each kernel takes one struct of arguments, which arguments.rs mirrors.

#include "attention_flash.cuh"
#include "attention_plain.cuh"
#include "bandwidth.cuh"
#include "norm.cuh"
#include "gemm_plain.cuh"
#include "gemm_streaming.cuh"
#include "gemm_tiled.cuh"
#include "copy_rows.cuh"
#include "embed_sampled.cuh"
#include "rank.cuh"
#include "route.cuh"
#include "sample_coarse.cuh"
#include "sample_filter.cuh"
#include "sample_scan.cuh"

// Last, since it checks the structs of all the others.
#include "argument_layouts.cuh"
