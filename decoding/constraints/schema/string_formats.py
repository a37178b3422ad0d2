"""The known formats as patterns. Each admits every string that the check accepts.

No small pattern can verify Punycode, an international name or a leap second's zone. Those are left to the check.
"""

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_MONTH_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[0-9]{{4}}-{_MONTH_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]+)?"
_TIME = (
    f"(?:{_CLOCK}:[0-5][0-9]{_FRACTION}[Zz]|23:59:60{_FRACTION}[Zz]|{_CLOCK}:(?:[0-5][0-9]|60){_FRACTION}[+-]{_CLOCK})"
)


def _units(first: str, second: str, third: str) -> str:
    """RFC 3339 lets a duration start and stop at any unit, but skip none."""
    a, b, c = (f"[0-9]+{unit}" for unit in (first, second, third))
    return f"(?:{a}(?:{b}(?:{c})?)?|{b}(?:{c})?|{c})"


_DURATION = f"P(?:{_units(*'YMD')}(?:T{_units(*'HMS')})?|T{_units(*'HMS')}|[0-9]+W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    forms = [f"(?:{group}:){{6}}(?:{group}:{group}|{_IPV4})"]
    for num_before in range(8):
        before = ":".join([group] * num_before)
        room = 7 - num_before
        after = [f"(?:{group}:){{0,{room - 1}}}{group}"] if room else []
        after += [f"(?:{group}:){{0,{room - 2}}}{_IPV4}"] if room > 1 else []
        forms.append(f"{before}::(?:{'|'.join(after)})?")
    return f"(?:{'|'.join(forms)})"


_NON_ASCII = "\x80-\U0010ffff"
# Only Punycode may have hyphens in both the third and the fourth place.
_ALNUM, _INNER = "[a-zA-Z0-9]", "[a-zA-Z0-9-]"
_LABEL = (
    f"(?:{_ALNUM}(?:{_INNER}{{0,2}}{_ALNUM}|{_INNER}(?:{_ALNUM}{_INNER}|-{_ALNUM}){_INNER}{{0,58}}{_ALNUM})?"
    f"|xn--{_INNER}{{0,58}}{_ALNUM})"
)
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*"
_IDN_LABEL = f"[a-zA-Z0-9{_NON_ASCII}](?:-*[a-zA-Z0-9{_NON_ASCII}])*"
_IDN_HOSTNAME = rf"{_IDN_LABEL}(?:\.{_IDN_LABEL})*"


def _email(letters: str, hostname: str) -> str:
    atom = f"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{letters}-]+"
    quoted = rf'"(?:[\t !#-\[\]-~{letters}]|\\[\t -~]){{0,62}}"'
    return (
        rf"(?:(?=[^@]{{1,64}}@){atom}(?:\.{atom})*|{quoted})@(?:{hostname}|\[(?:{_IPV4}|IPv6:[0-9a-fA-F:.]{{2,45}})\])"
    )


def _uri(letters: str = "", query_letters: str = "", *, relative: bool) -> str:
    def chars(more: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={letters}{more}-]|%{_HEX}{{2}})"

    future_address = rf"[vV]{_HEX}+\.[a-zA-Z0-9._~!$&'()*+,;=:-]+"
    authority = rf"//(?:{chars(':')}*@)?(?:\[(?:{_ipv6()}|{future_address})\]|{chars('')}*)(?::[0-9]*)?"
    path = f"(?:/{chars(':@/')}*)?"
    rooted = f"{authority}{path}|/(?:{chars(':@')}+{path})?"
    start = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{rooted}|{chars(':@')}+{path})?"
    if relative:
        start = f"(?:{start}|{rooted}|{chars('@')}+{path})?"
    return rf"{start}(?:\?{chars(':@/?' + query_letters)}*)?(?:#{chars(':@/?')}*)?"


_IRI_LETTERS = "\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U000efffd"
_PRIVATE_USE = "\ue000-\uf8ff\U000f0000-\U0010fffd"
_POINTER = "(?:/(?:[^~]|~[01])*)?"
_NAME = rf"(?:\w|%{_HEX}{{2}})+"
_VARIABLE = rf"{_NAME}(?:\.{_NAME})*(?::[1-9][0-9]{{0,3}}|\*)?"
_TEMPLATE = rf"(?:[!#$&-;=?-\[\]_a-z~{_NON_ASCII}]|%{_HEX}{{2}}|\{{[+#./;?&=,!@|]?{_VARIABLE}(?:,{_VARIABLE})*\}})*"

FORMAT_PATTERNS = {
    name: f"^{pattern}$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": _DURATION,
        "email": _email("", _HOSTNAME),
        "idn-email": _email(_NON_ASCII, _IDN_HOSTNAME),
        "hostname": _HOSTNAME,
        "idn-hostname": _IDN_HOSTNAME,
        "ipv4": _IPV4,
        "ipv6": _ipv6(),
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": _uri(relative=False),
        "uri-reference": _uri(relative=True),
        "iri": _uri(_IRI_LETTERS, _PRIVATE_USE, relative=False),
        "iri-reference": _uri(_IRI_LETTERS, _PRIVATE_USE, relative=True),
        "uri-template": _TEMPLATE,
        "json-pointer": _POINTER,
        "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    }.items()
}
KNOWN_FORMATS = frozenset({*FORMAT_PATTERNS, "regex"})

_SEXTET = "[A-Za-z0-9+/]"
BASE64_PATTERN = f"^(?:{_SEXTET}{{4}})*(?:{_SEXTET}[AQgw]==|{_SEXTET}{{2}}[AEIMQUYcgkosw048]=)?$"
