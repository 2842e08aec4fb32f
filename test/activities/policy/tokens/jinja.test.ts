import { expect, test } from '@jest/globals';
import { ChatTemplate } from '../../../../activities/policy/tokens/chat-template';
import { PYTHON_RENDERINGS } from './jinja-cases';

const render = (source: string) => new ChatTemplate(source, {}).render([]);

test.each(PYTHON_RENDERINGS)('%s gives %j, as in Python', (source, text) =>
  expect(render(source)).toBe(text),
);

test.each([
  ["{{ 'a' + {'b': 1} }}", 'Cannot add'],
  ['{{ [].pop() }}', 'Cannot pop'],
  ["{{ '{:>3}'.format(1) }}", 'Cannot format the field {:>3}'],
  ['{{ [1] | constructor }}', 'Unknown ArrayValue filter: constructor'],
  ['{% for x in none %}{% endfor %}', 'not iterable'],
])('%s fails with its cause', (source, cause) => expect(() => render(source)).toThrow(cause));
