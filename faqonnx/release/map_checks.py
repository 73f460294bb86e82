from faqonnx.release.checks import check_faultmap as check_faultmap
