from faqonnx.base.options import public


def test_none_stands_for_the_default_of_any_optional_parameter():
    @public()
    def function(required, second=2, *, protect=(), flag=True):
        return required, second, protect, flag

    assert function(None, None, protect=None, flag=None) == (None, 2, (), True)
    assert function(1, 0, protect="", flag=False) == (1, 0, "", False)
