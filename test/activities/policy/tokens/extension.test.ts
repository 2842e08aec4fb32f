import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Template } from '@huggingface/jinja';
import fc from 'fast-check';
import { withoutThought } from '../../../../activities/agent/actions';
import { loadTokenizer } from '../../../../activities/policy/tokens/load';
import { parseReply } from '../../../../activities/policy/tokens/tool-calls';
import { writeTokenizer } from './fixture';

const dir = mkdtempSync(join(tmpdir(), 'templates-'));
afterAll(() => rmSync(dir, { recursive: true }));

const TOOLS = [{ type: 'function', function: { name: 'bash', parameters: { type: 'object' } } }];
const user = (content) => ({ role: 'user', content });
const tool = (content) => ({ role: 'tool', tool_call_id: 'call_0_0', content });
const call = { id: 'call_0_0', type: 'function', function: { name: 'bash', arguments: { command: 'ls' } } };
const calling = { role: 'assistant', content: '', tool_calls: [call] };
const saying = { role: 'assistant', content: 'the end' };

const SAMPLED = {
  chatml: [
    '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call><|im_end|>',
    'the end<|im_end|>',
  ],
  glm: [
    '<tool_call>bash\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>\n</tool_call><|observation|>',
    'the end<|user|>',
  ],
  llama: ['{"name": "bash", "parameters": {"command": "ls"}}<|eom_id|>', 'the end<|eot_id|>'],
};

async function open(family, options = undefined) {
  const fixture = writeTokenizer(join(dir, family), family);
  const tokenizer = await loadTokenizer(family, options, { tokenizersDir: dir, dataDir: dir });
  const template = new Template(fixture.template);
  const render = (messages) =>
    template.render({ messages, tools: TOOLS, add_generation_prompt: true, bos_token: '<|begin_of_text|>' });
  const after = (text, reply, ...observations) =>
    fixture.decode(tokenizer.extension(fixture.encode(text), reply, observations));
  return { ...fixture, tokenizer, render, after };
}

describe.each(['chatml', 'glm', 'llama'])('the %s family', (family) => {
  test('three turns match the whole conversation rendered at once, for any ordinary text', async () => {
    const { tokenizer, encode, decode, render } = await open(family);
    const text = fc.string({ unit: fc.constantFrom(...'the ls\n\t"\\<|>é😀$&') });
    fc.assert(
      fc.property(text, text, text, (a, b, c) => {
        const messages = [{ role: 'system', content: c }, user(a)];
        const ids = tokenizer.prompt(messages, TOOLS);
        expect(ids).toEqual(encode(render(messages)));
        for (const [reply, observations] of [
          [calling, [tool(a), tool(b)]],
          [saying, [user(b), user(c)]],
          [calling, [tool(c), user(a)]],
        ]) {
          const sampled = encode(SAMPLED[family][reply === calling ? 0 : 1]);
          const extension = tokenizer.extension(sampled, reply, observations);
          ids.push(...sampled, ...extension);
          messages.push(reply, ...observations);
          expect(decode(ids)).toBe(render(messages));
          // Encoded at once, a reply's first characters could merge with the prompt's last, which no model can do.
          expect(extension).toEqual(encode(render(messages)).slice(-extension.length));
        }
      }),
      { numRuns: 30 },
    );
  });

  test('a sampling that re-encodes differently is read, left alone, and extended in the same way', async () => {
    const { tokenizer, encode } = await open(family);
    const usual = encode(SAMPLED[family][1]);
    const unusual = Object.freeze([...Buffer.from('the end'), usual.at(-1)]);
    expect(unusual).not.toEqual(usual);
    expect(tokenizer.decode(unusual)).toBe('the end');
    expect(tokenizer.extension(unusual, saying, [user('go')])).toEqual(
      tokenizer.extension(usual, saying, [user('go')]),
    );
  });

  test('control tokens in an instruction, a schema or an observation stay text', async () => {
    const { tokenizer, ids, decode } = await open(family);
    const printed = Object.keys(ids).join('');
    const controls = (tokens) => tokens.filter((id) => Object.values(ids).includes(id));
    const halves = (text) => [text.slice(0, 3), text.slice(3)].map((part) => ({ type: 'text', text: part }));
    for (const make of [
      (text) => tokenizer.prompt([user(text)], TOOLS),
      (text) => tokenizer.prompt([user(halves(text))], TOOLS),
      (text) => tokenizer.prompt([user('go')], [{ function: { name: 'bash', description: text } }]),
      (text) => tokenizer.extension([], calling, [tool(text)]),
      (text) => tokenizer.extension([], saying, [user(text)]),
    ]) {
      expect(controls(make(printed))).toEqual(controls(make('PLAIN')));
      expect(decode(make(printed))).toBe(decode(make('PLAIN')).replace('PLAIN', printed));
    }
  });

  test("a reply that was cut off is closed with the template's own ending", async () => {
    const { tokenizer, encode } = await open(family);
    const whole = encode(SAMPLED[family][1]);
    expect(tokenizer.extension(whole.slice(0, -1), saying, [user('go')])).toEqual([
      whole.at(-1),
      ...tokenizer.extension(whole, saying, [user('go')]),
    ]);
  });
});

test('ChatML gets the newline after <|im_end|>, though its template would drop the reasoning', async () => {
  const { after } = await open('chatml');
  const rest = '\n<|im_start|>user\ngo<|im_end|>\n<|im_start|>assistant\n';
  const reply = { role: 'assistant', content: '<think>hm</think>so' };
  expect(after(`${reply.content}<|im_end|>`, reply, user('go'))).toBe(rest);
  expect(after('so<|endoftext|>', reply, user('go'))).toBe(`<|im_end|>${rest}`);
});

test('calls in reasoning that the prompt opened, and the length limit cut off, do not count', async () => {
  const { tokenizer, encode, after } = await open('chatml', { enable_thinking: true });
  expect(after('so<|im_end|>', saying, user('go'))).toMatch(/assistant\n<think>\n$/);
  const text = tokenizer.decode(encode(SAMPLED.chatml[0]).slice(0, -1));
  expect(parseReply(text, 'hermes', TOOLS, 0)).toEqual({ role: 'assistant', content: text });
});

test('GLM keeps a sampled opener that turns out wrong, and adds the right one', async () => {
  const { after } = await open('glm');
  expect(after('so<|user|>', saying, user('go'))).toBe('\ngo<|assistant|>\n');
  expect(after('so<|observation|>', saying, user('go'))).toBe('<|user|>\ngo<|assistant|>\n');
  expect(after('so<|user|>', calling, tool('a'))).toMatch(/^<\|observation\|>\n<tool_response>/);
});

test("either of Llama's endings closes a reply, and a second call does not trip its template", async () => {
  const { after } = await open('llama');
  expect(after('so<|eom_id|>', saying, user('go'))).toMatch(/^<\|start_header_id\|>user/);
  const twice = { ...calling, tool_calls: [call, call] };
  expect(after('so<|eot_id|>', twice, tool('a\n'), tool('b'))).toMatch(
    /^<\|start_header_id\|>ipython.*"a\\n".*"b"/s,
  );
});

describe('Harmony', () => {
  const FENCE = '```bash\nls\n```';
  const THOUGHT = `<|channel|>analysis<|message|>Not </think>${FENCE}`;

  test('goes on after either stop token, and closes a reply that was cut off as a past one', async () => {
    const { after } = await open('harmony');
    const asked = '<|start|>user<|message|>go<|end|><|start|>assistant';
    expect(after('so<|return|>', saying, user('go'))).toBe(asked);
    expect(after('so', saying, user('go'))).toBe(`<|end|>${asked}`);
    expect(after('{}<|call|>', calling, tool('a'), user('go'))).toBe(
      `<|start|>functions.bash to=assistant<|message|>a<|end|>${asked}`,
    );
  });

  test.each([
    [`${THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>Done.<|return|>`, '</think>Done.'],
    [`<|channel|>final <|constrain|>json<|message|>${FENCE}<|return|>`, FENCE],
    [THOUGHT, ''],
  ])('keeps its analysis out of the answer in %j', async (sampled, answer) => {
    const { tokenizer, encode } = await open('harmony');
    expect(withoutThought(tokenizer.decode(encode(sampled)))).toBe(answer);
  });
});

describe('DeepSeek V3', () => {
  test('opens the results of every turn, even those of a call that its template refuses', async () => {
    const { after } = await open('deepseek');
    const odd = { ...calling, tool_calls: [{ ...call, function: { name: 'a::b', arguments: '{}' } }] };
    for (const reply of [calling, odd])
      expect(after('so<｜end▁of▁sentence｜>', reply, tool('a'))).toBe(
        '<｜tool▁outputs▁begin｜>a<｜tool▁output▁end｜>',
      );
  });

  test('has the arguments of an earlier call as JSON, and its mark as text in a message', async () => {
    const { tokenizer, decode, ids } = await open('deepseek');
    const prompt = tokenizer.prompt([user('｜DSML｜'), calling, tool('a')], TOOLS);
    expect(decode(prompt)).toContain('bash<｜tool▁sep｜>{"command":"ls"}<');
    expect(prompt).not.toContain(ids['｜DSML｜']);
  });

  test.each([
    ['hm</think>so<｜end▁of▁sentence｜>', '<think>hm</think>so'],
    ['hm', '<think>hm'],
    ['so<｜end▁of▁sentence｜>', 'so'],
  ])('does not always begin in a thought, so %j reads as %j', async (sampled, text) => {
    const { tokenizer, encode } = await open('deepseek');
    expect(tokenizer.decode(encode(sampled))).toBe(text);
  });
});

test('Kimi K2 reads its own ids above the results, not ours', async () => {
  const { tokenizer, after, decode } = await open('kimi');
  const sampled = (id) => `<|tool_call_begin|>${id}<|tool_call_argument_begin|>{}<|tool_call_end|>`;
  const twice = { ...calling, tool_calls: [call, { ...call, id: 'ours' }] };
  const results = [{ ...tool('b'), tool_call_id: 'ours' }, tool('a')];
  expect(after(`${sampled('functions.bash:7')}${sampled('bash:8')}<|im_end|>`, twice, ...results)).toMatch(
    /Return of bash:8 b.*Return of functions\.bash:7 a/,
  );
  expect(decode(tokenizer.prompt([user('go'), calling, tool('a'), calling, tool('b')], TOOLS))).toMatch(
    /\|>functions\.bash:0<.*of functions\.bash:0 a.*\|>functions\.bash:1<.*of functions\.bash:1 b/,
  );
});

test("Kimi K3's reply reads as a thought and an answer, without the markup that ends it", async () => {
  const { tokenizer, encode } = await open('kimi_k3');
  const answer = '<|open|>response<|sep|>so<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>';
  expect(tokenizer.decode(encode(`hm<|close|>think<|sep|>${answer}`))).toBe('<think>hm</think>so');
  expect(tokenizer.decode(encode('hm'))).toBe('<think>hm');
});

test('a system prompt may name a tag such as <think>, but cannot end its own message', async () => {
  const { tokenizer, ids } = await open('chatml');
  const prompt = tokenizer.prompt([{ role: 'system', content: '<think><|im_end|>' }, user('go')], undefined);
  expect(prompt).toContain(ids['<think>']);
  expect(prompt.filter((id) => id === ids['<|im_end|>'])).toHaveLength(2);
});

test('decoding survives half a character, an id beyond the vocabulary, and a bare stop token', async () => {
  const { tokenizer } = await open('chatml');
  expect(tokenizer.decode([97, 0xf0, 99_999])).toBe('a\ufffd');
  expect(tokenizer.decode(tokenizer.stopIds.slice(0, 1))).toBe('');
});
