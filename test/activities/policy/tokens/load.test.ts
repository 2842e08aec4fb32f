import { once } from 'node:events';
import { existsSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { loadTokenizer } from '../../../../activities/policy/tokens/load';
import { InputError } from '../../../../core/errors';
import { writeTokenizer } from './fixture';

const dir = mkdtempSync(join(tmpdir(), 'templates-'));
const load = (name, options = undefined) =>
  loadTokenizer(name, options, { tokenizersDir: dir, dataDir: dir });
const refusal = (name) => load(name).catch((error) => error);
const TASK = [{ role: 'user', content: 'go' }];

function folder(name, files = {}) {
  const fixture = writeTokenizer(join(dir, name), 'chatml');
  for (const [file, text] of Object.entries(files)) {
    if (text === null) rmSync(join(dir, name, file));
    else writeFileSync(join(dir, name, file), text);
  }
  return fixture;
}

const requests = [];
let fault;
const hub = createServer((request, response) => {
  requests.push(request);
  const file = join(dir, request.url.includes('kimi') ? 'ranked' : 'served', basename(request.url));
  if (fault && file.endsWith('generation_config.json')) fault(response);
  else if (request.url.startsWith('/org/model') && existsSync(file)) response.end(readFileSync(file));
  else response.writeHead(404).end();
});

beforeAll(async () => {
  const { template } = writeTokenizer(join(dir, 'served'), 'chatml');
  const config = { chat_template: template, eos_token: { content: '<|im_end|>' } };
  folder('served', { 'chat_template.jinja': null, 'tokenizer_config.json': JSON.stringify(config) });
  await once(hub.listen(0, '127.0.0.1'), 'listening');
  process.env.HF_ENDPOINT = `http://127.0.0.1:${hub.address().port}`;
  process.env.HF_TOKEN = 'secret';
});
afterAll(() => {
  hub.close().closeAllConnections();
  rmSync(dir, { recursive: true });
});

test('a folder loads once for each set of options, with its stop ids and tool format', async () => {
  const { ids } = folder('plain');
  const tokenizer = await load('plain');
  expect(tokenizer).toMatchObject({
    stopIds: [ids['<|im_end|>'], ids['<|endoftext|>']],
    toolFormat: 'hermes',
  });
  expect(await load('plain')).toBe(tokenizer);
  expect((await load('plain', { enable_thinking: true })).prompt(TASK)).toContain(ids['<think>']);
  expect(tokenizer.prompt(TASK)).not.toContain(ids['<think>']);
});

test('a hub tokenizer is downloaded with the token, and afterwards read from the data directory', async () => {
  const tokenizer = await load('org/model');
  expect(requests.at(-1).headers.authorization).toBe('Bearer secret');
  requests.length = 0;
  const again = await loadTokenizer('org/model', undefined, { tokenizersDir: undefined, dataDir: dir });
  expect(again.prompt(TASK)).toEqual(tokenizer.prompt(TASK));
  expect(requests).toHaveLength(0);
});

test.each([
  ['busy', (response) => response.writeHead(503).end()],
  [
    'cut',
    (response) => response.writeHead(200, { 'content-length': 99 }).write('{', () => response.destroy()),
  ],
  ['html', (response) => response.end('<html>')],
])('a download that fails (%s) leaves nothing behind, and can be tried again', async (name, answer) => {
  fault = answer;
  const error = await refusal(`org/model-${name}`);
  fault = undefined;
  expect(error).not.toBeInstanceOf(InputError);
  expect(error.message).toContain('Could not download generation_config.json');
  expect(readdirSync(join(dir, 'hub')).join()).not.toMatch(new RegExp(`partial|${name}`));
  expect((await load(`org/model-${name}`)).stopIds).toHaveLength(2);
});

const RANKS = [
  ...Array.from({ length: 256 }, (_, byte) => Buffer.of(byte)),
  ...['bc', 'ab', 'abc', '漢'.repeat(2), 'a漢'].map((piece) => Buffer.from(piece)),
];
const TIKTOKEN = {
  'tokenizer.json': null,
  'generation_config.json': null,
  'chat_template.jinja': '{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}',
  'tiktoken.model': RANKS.map((bytes, rank) => `${bytes.toString('base64')} ${rank}\n`).join(''),
  'tokenization_kimi.py':
    'pat_str = "|".join([\n  r"""[\\p{Han}]+""",\n  r"""[\\p{L}&&[^\\p{Han}]]+""",\n])\n',
  'tokenizer_config.json': JSON.stringify({
    eos_token: '<|im_end|>',
    added_tokens_decoder: { 300: { content: '<|im_end|>', special: true } },
  }),
};

test("a vocabulary in tiktoken's form, as Kimi has it, loads from a folder or the hub", async () => {
  folder('ranked', TIKTOKEN);
  for (const name of ['ranked', 'org/model-kimi']) {
    const tokenizer = await load(name);
    const ids = tokenizer.prompt([{ role: 'user', content: 'abcab a漢漢' }]);
    expect(ids).toEqual([258, 257, 32, 97, 259, 300]);
    expect(tokenizer.decode(ids)).toBe('abcab a漢漢');
  }
});

test.each(['org/absent', '../plain', 'not a name'])(
  'the unknown tokenizer %s is refused with the remedy',
  async (name) => {
    const error = await refusal(name);
    expect(error).toBeInstanceOf(InputError);
    expect(error.message).toContain('--tokenizers-dir');
  },
);

const each = (body, before = '') => ({
  'chat_template.jinja': `${before}{% for m in messages %}${body}{% endfor %}`,
});

test.each([
  ['unended', each('{{ m.role }}: {{ m.content }}'), 'stop token'],
  ['numbered', each('{{ loop.index }} {{ m.content }}<|im_end|>'), 'depends on what came before'],
  ['rewriting', each('{{ m.content }}<|im_end|>', '{{ messages | length }}'), 'rewrites the opening'],
  [
    'forgetful',
    each('{% if loop.index < 3 %}{{ m.content }}<|im_end|>{% endif %}'),
    'leaves out user messages',
  ],
  ['unparsable', { 'chat_template.jinja': '{% for' }, 'cannot be extended'],
  ['bare', { 'chat_template.jinja': null }, 'has no chat template'],
  ['empty', { 'tokenizer.json': null }, 'has no tokenizer.json'],
  ['patternless', { ...TIKTOKEN, 'tokenization_kimi.py': '' }, 'tokenization_kimi.py has no pat_str'],
  ['unranked', { ...TIKTOKEN, 'tiktoken.model': '<html>' }, 'line 1 of tiktoken.model'],
  ['torn', { 'tokenizer.json': '{"add' }, 'unreadable tokenizer.json'],
])('the folder %s is refused by name, and loads once mended', async (name, files, reason) => {
  folder(name, files);
  const error = await refusal(name);
  expect(error).toBeInstanceOf(InputError);
  expect(error.message).toContain(`"${name}"`);
  expect(error.message).toContain(reason);
  folder(name);
  expect((await load(name)).toolFormat).toBe('hermes');
});

test('a template without tool messages is refused only when there are tools', async () => {
  folder('toolless', each('{% if m.role != "tool" %}{{ m.content }}<|im_end|>{% endif %}'));
  const tokenizer = await load('toolless');
  expect(tokenizer.prompt(TASK, undefined)).toHaveLength(3);
  expect(() => tokenizer.prompt(TASK, [{ function: { name: 'bash' } }])).toThrow(
    /"toolless".*leaves out tool messages/,
  );
});

test('a template that numbers the calls of the whole conversation is refused for tools', async () => {
  const number = `{{ (messages | map(attribute='tool_call_id') | select | unique | list | length) if m.role == 'tool' }}`;
  folder('counting', each(`${number}{{ m.content }}<|im_end|>`));
  const tokenizer = await load('counting');
  expect(() => tokenizer.prompt(TASK, [{ function: { name: 'bash' } }])).toThrow(
    'depends on what came before',
  );
});
