"""One module for each weight format. A format knows its library, and no engine."""

from quantshard.core.format import known_formats
from quantshard.formats import awq, bnb_4bit, bnb_8bit, compressed_tensors, eetq, fp8, gptq, mxfp4

known_formats += [
    bnb_4bit.Bnb4Bit(),
    bnb_8bit.Bnb8Bit(),
    awq.Awq(),
    gptq.Gptq(),
    fp8.Fp8(),
    compressed_tensors.CompressedTensors(),
    eetq.Eetq(),
    mxfp4.Mxfp4(),
]
