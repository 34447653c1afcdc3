"""The DSL's names for torch's dtypes."""

import cutlass
import torch

DSL_DTYPES = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int8: cutlass.Int8,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
}
