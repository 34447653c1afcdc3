"""Tests that would take CI past its 20 minutes. `make sweep` runs them."""

import re

_OTHER_FAMILIES = r"\[(?!Qwen3|BERT)"
PATTERN = re.compile(
    "|".join(
        [
            r"emulated/.*any_order\[sm_\w+-(rms-shared|regrouped-affine|post-late|gdpa|pooling|rope|softmax)\]",
            r"emulated/.*any_order\[sm_100a-(regrouped|packed)\]",
            r"emulated/.*(most_sms|between_shares|when_it_must|splits_its_queries|thread_copies)",
            r"emulated/.*head_sizes_and_options\[(?!sm_90a-sinks)",
            r"emulated/.*::test_(nan|nonsense|the_rows_after|hard_values).*\[sm_100a",
            r"emulated/.*quack_gemm\[(blackwell-(transposed|64-rows|reduce|narrow-swizzles)|hopper-transposed)\]",
            r"emulated/test_rowwise.py::test_the_rule_holds\[(wan|wide-heads|norm-alone)\]",
            r"emulated/test_blocks.py::test_the_rule_holds_in_the_epilogues\[(?!sm_90a-(swiglu|vit|mean)\])",
            r"emulated/test_blocks.py::test_(the_rule_holds_beside_cublas\[(?!.*(swiglu|smoothed))|hard_logits)",
            r"emulated/test_head.py::(?!test_the_rule_holds\[(fused-trained|kept-unfused-all)|.*(\[0.0-fused|\[8192))",
            r"emulated/test_adaptive.py::test_the_rule_holds_(?!in_the_epilogues\[sm_90a-dit-(mlp|closing))",
            r"emulated/test_rowwise.py::.*(per-channel|flux|head-100)",
            r"emulated/.*no_multiple_of_8\[(?!.*(hidden-85|norm-1020))",
            r"test_compiler.py::test_other_peoples_models_equal_eager\[(Wan|Qwen)",
            r"test_compiler_patterns.py::test_an_mlp_is_fused\[(?!silu in|.*None)",
            r"emulated/.*never_runs_together\[(?!sm_90a-384-(no team fits|hasty 3))",
            r"emulated/test_autocast.py::(?!test_the_rule_holds\[sm_90a-(linear-norm|qk-norm)\])",
            r"emulated/test_streaming.py::.*(large_means|whatever_order).*sm_100a",
            r"emulated/test_compiler.py::(?!test_pytorchs_encoder_layer\[True\])",
            r"emulated/test_patch.py::(?!.*padding\[sm_90a-Qwen3\]|test_a_norms_backward)",
            r"emulated/test_scores.py::(?!.*\[sm_90a(-t5|-a_rate_of_one_drops_all)\]|test_dropout_follows.*sm_90a)",
            r"emulated/test_rounding.py::(?!.*holds\[sm_90a-mlp)",
            r"emulated/test_projected.py::test_the_rule_holds\[(?!.*llama)",
            r"emulated/test_decoding.py::(test_the_rule_holds\[(?!.*sm_90a)(?!.*qwen)|.*(window-softcap|gemma|silu))",
            r"emulated/test_decoding.py::.*(autocast|long-chunk|odd-pages|biased|more-queries|any_order\[paged)",
            r"emulated/test_skinny.py::(?!test_the_rule_holds\[sm_90a-(qkv|layernorm|swiglu)|.*sm_100a-qkv|.*fp16)",
            r"emulated/test_short.py::(?!test_the_rule_holds\[(swin|t5))",
            r"emulated/test_fp8.py::(?!test_the_rule_holds\[(swiglu|lora-more.*)\]|test_hard_values)",
            r"emulated/test_generate.py::(?!.*Qwen3)",
            r"test_generate.py::.*(switched\[True|copy.*\[deepcopy|one_capture\[(OLMo|Llama)|\[penalties)",
            r"changes_both_alike\[(?!a hook edits the mask-|the scale-|RoPE-).*-(whole|blocks)\]",
            rf"(compiles_whole_with_padding|fuses_without_a_promise|graphs_as_the_stock_ones){_OTHER_FAMILIES}",
            r"explain_the_last\[(?!True-True)|a_window_longer_than_the_first_batch",
            r"test_examples\[arguments[4568]-|test_distributed_training\[ddp\]|backend_under_ddp",
        ]
    )
)
