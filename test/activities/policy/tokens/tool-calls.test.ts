import fc from 'fast-check';
import { parseReply } from '../../../../activities/policy/tokens/tool-calls';
import { WRITERS } from './writers';

const properties = {
  command: { type: 'string' },
  user: { anyOf: [{ type: 'string' }, { type: 'null' }] },
  timeout: { type: 'integer' },
  quiet: { type: 'boolean' },
  paths: { type: 'array' },
};
const TOOLS = [{ type: 'function', function: { name: 'bash', parameters: { type: 'object', properties } } }];

function read(text, format) {
  return (parseReply(text, format, TOOLS, 0).tool_calls ?? []).map((call) => {
    try {
      return JSON.parse(call.function.arguments);
    } catch {
      return 'malformed';
    }
  });
}

describe.each(Object.entries(WRITERS))('the %s format', (format, write) => {
  // These two end a call with the reply, and Llama's has no tags to keep a broken one from the next.
  const endsReply = format === 'llama3' || format === 'harmony';
  const both = (first, second) =>
    format === 'llama3'
      ? `${first}; ${second.replace('<|python_tag|>', '')}`
      : first + (endsReply ? '<|end|>' : '\n') + second;
  const ls = write({ command: 'ls' });

  test('calls leave the content and are numbered by turn', () => {
    expect(parseReply(`Look.\n${both(ls, write({}))}`, format, TOOLS, 3)).toEqual({
      role: 'assistant',
      content: 'Look.',
      tool_calls: [
        { id: 'call_3_0', type: 'function', function: { name: 'bash', arguments: '{"command":"ls"}' } },
        { id: 'call_3_1', type: 'function', function: { name: 'bash', arguments: '{}' } },
      ],
    });
    expect(parseReply('Done.\n', format, TOOLS, 0)).toEqual({ role: 'assistant', content: 'Done.\n' });
  });

  test('types come from the schema', () => {
    const values = { command: 'true', user: 'null', timeout: 5, quiet: false, paths: ['a'] };
    expect(read(write(values), format)).toEqual([values]);
    expect(read(write({ timeout: 'soon', unknown: '1' }), format)).toEqual([
      { timeout: 'soon', unknown: '1' },
    ]);
  });

  test('a string keeps its whitespace, and any tags in it', () => {
    const tags = [
      '<tool_call>',
      '</tool_call>',
      '<think>',
      '</think>',
      '</parameter>',
      '</function>',
      '</arg_value>',
      '<|end|>',
      '<|tool_call_end|>',
      '<｜tool▁call▁end｜>',
      '</｜DSML｜invoke>',
      '<|close|>call<|sep|>',
      '```',
    ];
    const unit = fc.constantFrom(...tags, ...' \n"\\a1;}');
    fc.assert(
      fc.property(fc.string({ unit }), (text) => {
        // Without escapes, a value that spells out the whole ending of a call does end it.
        fc.pre(!/(<\/parameter>\s*<\/function>|<\/arg_value>)\s*<\/tool_call>/.test(text));
        const values = { command: text };
        expect(read(both(write(values), ls), format)).toEqual([values, { command: 'ls' }]);
      }),
    );
  });

  test('calls inside reasoning do not count', () => {
    const pwd = write({ command: 'pwd' });
    expect(read(`<think>${pwd} or <tool_call></think>${ls}`, format)).toEqual([{ command: 'ls' }]);
    expect(read(`${pwd}</think>${ls}`, format)).toEqual([endsReply ? 'malformed' : { command: 'ls' }]);
    expect(read(`<think>${pwd}`, format)).toEqual([]);
    expect(read(`I saw a <think> tag. ${ls}`, format)).toEqual([{ command: 'ls' }]);
  });

  test('a call cut off at any point stays a call, and cannot run', () => {
    for (let end = ls.indexOf('bash'); end < ls.length; end++)
      expect(read(ls.slice(0, end), format)).toEqual(['malformed']);
    expect(parseReply(ls.slice(0, -1), format, TOOLS, 0).tool_calls[0].function.name).toBe('bash');
  });

  test('a broken call does not take the next one with it', () => {
    const broken = ls.replace(
      /"}|<\/(parameter|arg_value|｜DSML｜parameter)>|<\|close\|>argument<\|sep\|>/,
      '',
    );
    const next = format === 'llama3' ? [] : [{ command: 'ls' }];
    expect(read(both(broken, ls), format)).toEqual(['malformed', ...next]);
  });

  test('arguments that nest too deep to be written again are no fault of ours', () => {
    const deep = '['.repeat(50_000) + ']'.repeat(50_000);
    const [call] = read(write({ paths: [] }).replace('[]', deep), format);
    expect([{ paths: deep }, 'malformed']).toContainEqual(call);
  });
});

test('a Qwen3-Coder call needs only one of its two tags to be a call', () => {
  const ls = WRITERS.qwen3_coder({ command: 'ls' });
  const bare = ls.replace('<tool_call>', 'Look.');
  expect(read(bare + ls, 'qwen3_coder')).toEqual([{ command: 'ls' }, { command: 'ls' }]);
  expect(read(`<think>${bare}</think>`, 'qwen3_coder')).toEqual([]);
  expect(read(bare.replace('</tool_call>', ''), 'qwen3_coder')).toEqual([]);
});

test("Python's spelling of a boolean or a list is understood", () => {
  const written = { quiet: 'True', command: 'True', paths: `['a"\\'', "it's None", None]` };
  expect(read(WRITERS.qwen3_coder(written), 'qwen3_coder')).toEqual([
    { quiet: true, command: 'True', paths: [`a"'`, "it's None", null] },
  ]);
});

const LS = '{"command": "ls"}';

test.each([
  ['llama3', ` {"name": "bash", "parameters": ${LS}}`],
  ['llama3', `{"type": "function", "name": "bash", "parameters": ${LS}}`],
  ['llama3', `<think>hm</think>\n{\n  "name": "bash",\n  "arguments": ${LS}\n};`],
  ['harmony', ` to=functions.bash<|channel|>commentary json<|message|>${LS}`],
  ['harmony', `<|channel|>commentary to=functions.bash <|constrain|>json<|message|>${LS}`],
  [
    'harmony',
    `<think>hm</think><|start|>assistant<|channel|>analysis to=functions.bash code<|message|>${LS}<|call|>`,
  ],
  [
    'deepseek_v3',
    `<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>bash\n\`\`\`json\n${LS}\n\`\`\`<｜tool▁call▁end｜><｜tool▁calls▁end｜>`,
  ],
  ...['function_calls', 'tool_calls'].map((block) => [
    'deepseek_dsml',
    `<｜DSML｜${block}>\n${WRITERS.deepseek_dsml({ command: 'ls' })}\n</｜DSML｜${block}>`,
  ]),
  [
    'deepseek_dsml',
    `<｜DSML｜calls>${WRITERS.deepseek_dsml({ command: 'ls' })}</｜DSML｜calls>`.replaceAll(
      'DSML｜',
      'DSML｜ ',
    ),
  ],
  ['kimi_k2', `<|tool_calls_section_begin|>${WRITERS.kimi_k2({ command: 'ls' })}<|tool_calls_section_end|>`],
  [
    'kimi_k3',
    `<|open|>tools<|sep|><|open|>call tool="bash"<|sep|><|open|>json type="object"<|sep|>${LS}<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|>`,
  ],
])('%s reads a call, and leaves no markup, in %j', (format, text) => {
  const { content, tool_calls } = parseReply(text, format, TOOLS, 0);
  expect(tool_calls.map((call) => call.function)).toEqual([{ name: 'bash', arguments: '{"command":"ls"}' }]);
  expect(content.replace('<think>hm</think>', '')).toBe('');
});

test.each([
  ['llama3', '{"name": "demo", "version": 1}', []],
  ['llama3', `The file holds {"name": "bash", "parameters": ${LS}}`, []],
  ['llama3', '<|python_tag|>print(1)', ['malformed']],
  ['harmony', 'Set it to=functions.bash', []],
  ['harmony', '<|channel|>analysis to=python code<|message|>print(1)', ['malformed']],
])('%s runs nothing of %j', (format, text, calls) => expect(read(text, format)).toEqual(calls));

test.each([
  ['{"name": "bash", "arguments": "{\\"command\\": \\"ls\\"}"}', { command: 'ls' }],
  ['{"name": "bash"}', {}],
  ['{"name": "bash", "parameters": {"command": "ls"}}', 'malformed'],
  ['{"name": "bash", "arguments": ["ls"]}', 'malformed'],
  ['{"arguments": {}}', 'malformed'],
  ['7', 'malformed'],
])('hermes reads %s as %j', (body, expected) => {
  expect(read(`<tool_call>${body}</tool_call>`, 'hermes')).toEqual([expected]);
});
