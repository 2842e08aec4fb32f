/** Templates and their output. transformers.test.ts checks the output against Jinja2 itself. */
export const PYTHON_RENDERINGS = [
  [
    `{{ [none, true, {'a': "it's"}, 1.5] }}{{ absent | string }}{{ none }}`,
    `[None, True, {'a': "it's"}, 1.5]None`,
  ],
  ["{{ ' \ufeffgo\x1f\n' | trim }}", '\ufeffgo'],
  [
    "{{ '\n a \n'.strip('\n') }}|{{ 'xax'.lstrip('x') }}|{{ ' a '.rstrip() }}|{{ 'xax' | trim('x') }}",
    ' a |ax| a|a',
  ],
  [
    "{{ ['a', 'A', 'a'] | unique | list }}{{ ['a', 'A', 'a'] | unique(case_sensitive=true) | list }}",
    "['a']['a', 'A']",
  ],
  ["{{ dict({'a': 1, 'b': 2}, b=3, **{'c': 4}) | tojson }}", '{"a": 1, "b": 3, "c": 4}'],
  ['{{ 1 <= 5 <= 9 }}{{ 1 <= 50 <= 9 }}{{ 1 <= 0 <= 9 }}{{ (1 == 2) == false }}', 'TrueFalseFalseTrue'],
  [
    "{{ [1, [2]] == [1, [2]] }}{{ '' == 0 }}{{ absent == none }}{{ {'a': 1} != {'a': 1} }}",
    'TrueFalseFalseFalse',
  ],
  [
    "{{ none in [none] }}{{ absent in ['a'] }}{{ 'a' not in absent }}{{ 1 in {'a': 1} }}",
    'TrueFalseTrueFalse',
  ],
  [
    '{% set a = {"b": 3} %}{{ false is sameas false }}{{ 0 is not sameas(false) }}{{ 6 is divisibleby a.b }}',
    'TrueTrueTrue',
  ],
  ['{{ {} is iterable }}{{ none is iterable }}{{ 1.5 is float }}{{ true is number }}', 'TrueFalseTrueTrue'],
  [
    "{{ ['a', 'b', ''] | select | reject('equalto', 'a') | map('upper') | map('replace', 'B', 'c') | list }}",
    "['c']",
  ],
  [
    "{{ [{'f': {'n': 1}}, {'f': {'n': 2}}, {'f': {}}] | selectattr('f.n', 'in', [2]) | map(attribute='f.n') | list }}",
    '[2]',
  ],
  ["{{ [{'a': 1}, {}] | rejectattr('a', 'defined') | map(attribute='a', default=7) | list }}", '[7]'],
  ["{{ [3, 1, 2] | min }}{{ ['a', 'B'] | max }}{{ [{'n': 2}, {'n': 3}] | sum(attribute='n') }}", '1B5'],
  [
    "{{ [true, none, 1] | join(',') }} {{ '-'.join(['a', 'b']) }} {{ 'a' ~ none ~ [1] }}",
    'True,None,1 a-b aNone[1]',
  ],
  [
    "{{ '😀' | length }}{{ absent | length }}{{ absent | default }}{{ '' | d('x', true) }}{{ [] | first }}",
    '10x',
  ],
  ["{{ 'ab' * 2 }}{{ [0] * 2 }}{{ '{} {x} {{}}'.format(1, x='y') }}", 'abab[0, 0]1 y {}'],
  [
    "{% for x in absent %}a{% endfor %}{% for c in 'hi' if c != 'h' %}{{ c }}{% endfor %}{% for a, b in [(1, 2)] %}{{ b }}{% endfor %}",
    'i2',
  ],
  ['{% set q = [1] %}{% set _ = q.append(2) %}{{ q.pop(0) }}{{ q }}', '1[2]'],
];
