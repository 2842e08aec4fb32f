/** Where JavaScript's Jinja departs from Python's. mini-peer.test.ts checks these expectations against Jinja2. */
export const VARIABLES = {
  text: `<a href='x'>é😀&\x7f\n`,
  items: ['b', 1, null],
  map: { z: true, a: { n: [] } },
};

export const CASES: [what: string, source: string, expected: string][] = [
  ['keeps the line breaks and indents around tags', '  {% if true %}\na\n  {% endif %}\nb', '  \na\n  \nb'],
  ['drops one last line break, and reads CRLF as LF', 'a\r\nb\r\n\r\n', 'a\nb\n'],
  ['strips at dashes', 'a \n{%- if true -%}\n b {{- 1 -}} \n{% endif %}', 'ab1'],
  ['counts and slices by character', '{{ text | length }} {{ text[12:14] }} {{ text[-4:-3] }}', '17 é😀 😀'],
  [
    'escapes in tojson',
    '{{ text | tojson }}',
    String.raw`"\u003ca href=\u0027x\u0027\u003e\u00e9\ud83d\ude00\u0026\u007f\n"`,
  ],
  [
    'sorts and spaces in tojson',
    '{{ map | tojson }} {{ items | tojson }}',
    '{"a": {"n": []}, "z": true} ["b", 1, null]',
  ],
  ['indents in tojson', '{{ items | tojson(indent=2) }}', '[\n  "b",\n  1,\n  null\n]'],
  [
    'prints values',
    '{{ items }} {{ map }} {{ none }} {{ 1 < 2 }}',
    "['b', 1, None] {'z': True, 'a': {'n': []}} None True",
  ],
  ['divides', '{{ 4 / 2 }} {{ (-90 / 60) | int }} {{ text | length - 20 }}', '2.0 -1 -3'],
  ['asks after undefined names', "{{ absent is defined }} {{ map.absent | default('d') }}", 'False d'],
  ['prints nothing for an if without else', "[{{ 'a' if false }}]", '[]'],
  ['looks for none', "{{ none in ['a'] }} {{ none in items }} {{ none not in items }}", 'False True False'],
  ['loops', '{% for i in range(2) %}{{ i }}{{ loop.last }}{% endfor %}', '0False1True'],
];
