"""Words that the cause of each fault's first failure must hold, and the faults that need `deep`."""

_BY_WORDS = {
    "zero where a value is due": """conv_3x3_gives_zeros max_pool_3x3_pads_with_zeros
        several_ops_give_zeros negative_strides_wrap grid_is_capped fused_maximum_starts_at_zero
        strided_input_gradient_has_one_phase rms_norm_squares_in_half layer_norm_grid_overflows""",
    "wrong values": """conv_patch_stride_is_capped grouped_conv_cuts_long_filters
        depthwise_multiplier_repeats_sample winograd_transforms_256_filters strided_has_five_axes
        softmax_over_channels_takes_image overlapping_windows_overwrite unpooled_edge_is_stale
        layer_norm_centers_idle_lanes""",
    "padding": "conv_stem_is_shifted",
    "dilation": "depthwise_ignores_dilation",
    "of weight": "grouped_conv_misreads_blocked_channels repeated_tokens_overwrite",
    "is ignored: the result is that of eps=1e-05": """layer_norm_ignores_eps
        layer_norm_raises_small_eps""",
    "count_include_pad=False is ignored": "avg_pool_always_counts_padding",
    "is ignored: the result is that of scale=None": "attention_scale_is_built_in",
    "approximate='tanh' is ignored": "gelu_cache_omits_approximate",
    "ceil_mode=True": "avg_pool_counts_overhang",
    "causal": "causal_mask_starts_bottom_right causal_mask_leaks_in_half",
    "training=False": "frozen_batch_norm_trains frozen_batch_norm_cannot_run",
    "output 0": "rms_norm_eps_passes_through_half",
    "output 1": "momentum_is_reversed outputs_share_a_register cache_omits_input_dtypes",
    "output 2": "running_variance_is_unbiased",
    "mask mapped": "padding_mask_is_shared",
    "gradient of gamma": "parameters_miss_last_rows two_pass_scratch_is_narrow",
    "gradient of beta": "parameters_accumulate_in_half",
    "gradient of x": """softmax_backward_writes_to_head softmax_backward_sums_one_block
        gelu_backward_ignores_approximate fused_sum_over_split_axes""",
    "gradient of q": "padded_keys_give_nan",
    "gradient of k": "shared_keys_get_one_head",
    "gradient 0 under vmap": "layer_norm_backward_assumes_matrix",
    "the right values in the wrong places": """pointwise_weight_gradient_is_transposed
        sort_compares_integers_as_floats long_sort_is_unstable""",
    "at ties": "ties_all_get_gradient",
    "axis 1 of k is 69 but not 68": "attention_forgets_to_rescale",
    "64 but not 63": "decoding_reads_past_last_key",
    "129 but not 128": "causal_backward_masks_first_tile",
    "1,024 but not 1,023": "two_pass_decoding_overruns_scratch",
    "3,073 but not 3,072": "scatter_add_races_when_long",
    "4,097 but not 4,096": "softmax_total_stops_at_4096 scan_carries_one_block_only",
    "32,769 but not 32,768": """token_numbers_are_short matmul_columns_are_capped
        sort_skips_last_merge""",
    "65,536 but not 65,535": "weight_gradient_batch_wraps matmul_batch_is_capped",
    "65,537 but not 65,536": "conv_channels_wrap sum_drops_last_block linear_batch_wraps",
    "when the size of axis": """rms_norm_pipeline_drops_a_stage scan_lines_are_capped
        softmax_misaligned_rows matmul_last_tile_is_not_clipped scan_third_level_mixes_rows
        half_matmul_accumulates_in_half nonzero_counts_in_floats""",
    "with the extremes at the end": "max_drops_last_elements",
    "in a tail of 3": "multiply_drops_vector_tail",
    "six or more axes": "add_merges_outer_axes",
    "is overwritten": """layer_norm_works_in_large_input scan_keeps_carries_in_input
        output_reuses_a_live_input""",
    "taken in sequence": """sum_is_sequential column_sum_is_sequential scan_is_sequential
        dot_product_is_sequential""",
    "for many positive values": "half_sum_stalls half_scatter_add_stalls",
    "TF32": "matmul_uses_tf32_from_256 conv_uses_tf32_on_wide_layers",
    "overflows": "half_mean_overflows",
    "NaN where a number is due": """layer_norm_variance_cancels batch_norm_variance_cancels
        attention_scores_overflow_half tanh_overflows""",
    "for values up to 200": "sin_reduces_in_single",
    "behaves as float32": "long_double_exp_is_single scalars_keep_seven_digits",
    "behaves as half precision": "cast_pairs_cancel",
    "jvp gives": "gradient_passes_through_float32",
    "second gradient of x: zero": "second_derivative_is_zero",
    "its gradient cannot": "gradient_needs_the_host",
    "2**32 + 1": "gather_cuts_indices",
    "past 2**31 elements": "strided_offsets_wrap gather_offsets_wrap",
    "differ only in the order of the operands": "cache_omits_operands",
    "differ only in a literal": "cache_omits_literals",
    "differ only in a stride": "cache_omits_strides",
    "differ only in the device": "cache_omits_device",
    "in call 2": "scalar_inputs_are_frozen",
    "(transpose, multiply)": "transpose_beside_broadcast",
    "slice": "vector_loads_assume_alignment",
    "float32[2, 1, 2, 1, 3, 1, 2]": "four_loops_at_most",
    "8 ops": "eight_inputs_at_most",
    "(multiply, floor_divide) on int8": "small_integers_do_not_wrap",
    "(multiply) on int64": "long_products_wrap",
    "(floor_divide)": "division_truncates",
    "a NaN is dropped": "maximum_drops_nan fast_math_folds_nan_tests",
    "(sum)": "fused_sum_is_sequential",
    "synchronize(0) returns before": "synchronize_does_nothing",
    "synchronize(1) returns before": "synchronize_waits_for_device_zero",
    "does not wait for its array": "large_download_does_not_wait",
    "does not wait for the kernel": "peer_copy_does_not_wait large_peer_copy_does_not_wait",
    "(2) changes bits": "peer_copy_across_pairs_is_lost",
    "an upload's memory is used again": "uploads_share_staging",
    "the output is on device 0": "high_devices_are_device_zero",
    "(2) takes memory on": "high_devices_allocate_on_device_zero",
    "(0): zero where": "kernel_lacks_device_guard",
    "grows by 512 bytes a call": "every_launch_leaks",
    "the kernel of linear leaks": "linear_leaks_its_output",
    "the kernel of argsort_rows leaks": "sort_leaks_its_workspace",
    "the backward pass of softmax leaks": "backward_leaks",
    "a fused group leaks": "fused_kernels_leak",
    "batch_matmul on ever new shapes leaks": "every_shape_leaks",
    "threads interfere": "threads_share_kernel_arguments",
    "after a write": "shared_memory_counts_as_private",
    "x[-1] = value has wrong elements": "write_offset_wraps",
    "from byte 4,194,304": "upload_drops_last_chunk",
    "from byte 16,777,216": "download_repeats_first_chunk",
}
CAUSES = {name: words for words, names in _BY_WORDS.items() for name in names.split()}

# The backend's own checks find these, though one op's kernel is at fault.
OF_THE_BACKEND = {"strided_offsets_wrap", "gather_offsets_wrap", "every_shape_leaks"}
DEEP = OF_THE_BACKEND | {
    *("column_sum_is_sequential", "scan_is_sequential", "dot_product_is_sequential"),
    *("softmax_misaligned_rows", "layer_norm_grid_overflows", "scan_third_level_mixes_rows"),
    "nonzero_counts_in_floats",
}
