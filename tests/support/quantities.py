"""CEL expressions that are true. One test has the API server confirm that, and another has our evaluator."""

TRUE_IN_KUBERNETES = [
    "quantity('200M') == quantity('0.2G')",
    "quantity('50M').compareTo(quantity('50Mi')) == -1",
    "quantity('1Gi').isGreaterThan(quantity('1G'))",
    "quantity('-1').isLessThan(quantity('1m'))",
    "quantity('1.5Ki') == quantity('1536')",
    "quantity('1e3') == quantity('1k') && quantity('1E') == quantity('1E18')",
    "quantity('+.5') == quantity('500m') && quantity('5.') == quantity('5000000u')",
    "quantity('0.1n') == quantity('1n') && quantity('-0.1n') == quantity('-1n')",
    "quantity('100Ei') == quantity('9223372036854775807')",
    "quantity('100m').add(quantity('200m')) == quantity('0.3')",
    "quantity('50k').add(20).sub(quantity('100k')).sub(-50000) == quantity('20')",
    "quantity('50k').asInteger() == 50000",
    "quantity('250m').asApproximateFloat() == 0.25",
    "quantity('50000000G').isInteger() && !quantity('1500m').isInteger()",
    "!quantity('9999999999999999999999999999999999999G').isInteger()",
    "sign(quantity('-3m')) == -1 && sign(quantity('0')) == 0",
    "isQuantity('1.3Gi') && isQuantity('10000k')",
    "!['200K', '1,3G', 'Three', '', '1 Gi', '1ki', '1e', '1GiB'].exists(text, isQuantity(text))",
]
