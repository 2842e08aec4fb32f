/** Compares with the real mini-swe-agent, on the configs that it ships. */
import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { execFile } from 'node:child_process';
import { basename, delimiter, join } from 'node:path';
import { promisify } from 'node:util';
import { compileJinja } from '../../../activities/agent/mini/jinja';
import { loadAgentConfig } from '../../../activities/agent/mini/load';
import { startPolicy, SUBMIT, type Answer } from '../../support/policy';
import { runCli } from '../../support/processes';
import { skipping } from '../../support/skip';
import { makeTask, tempDir } from '../../support/tasks';
import { CASES, VARIABLES } from './jinja-cases';

const pythons = process.env.TRIALFLOW_TEST_MINI_PYTHONS?.split(delimiter) ?? [];
const LONG_MS = 1_200_000;

async function ask(python: string, request: object): Promise<{ configs: string[]; rendered: string[][] }> {
  const running = promisify(execFile)(python, [join(__dirname, 'mini_peer.py')], { maxBuffer: 2 ** 30 });
  running.child.stdin.end(JSON.stringify(request));
  return JSON.parse((await running).stdout.trimEnd().split('\n').at(-1));
}

async function shipped(python: string) {
  const { configs } = await ask(python, {});
  return configs.map((file) => ({ file, ...loadAgentConfig([file], 'local').agent }));
}

const text = fc.oneof(
  fc.string({ unit: 'binary' }),
  fc.string({ unit: 'binary-ascii' }),
  fc.constant('{{ a }} <&\'">\n'),
);
/** Around the length at which the templates shorten, in characters of one and two UTF-16 units. */
const output = fc.oneof(
  text,
  fc
    .tuple(text, fc.constantFrom('x', 'é', '😀'), fc.integer({ min: 9990, max: 10_005 }))
    .map(([end, fill, count]) => fill.repeat(count) + end),
);
const variables = fc.record({
  task: text,
  output: fc.record({
    output,
    returncode: fc.integer({ min: -1, max: 255 }),
    exception_info: fc.oneof(fc.constant(''), text),
  }),
  error: text,
  actions: fc.array(text, { maxLength: 3 }),
  finish_reason: fc.constantFrom('stop', 'length', 'tool_calls', null),
  has_tool_calls: fc.boolean(),
  n_model_calls: fc.integer({ min: 970, max: 1000 }),
  elapsed_seconds: fc.integer({ min: 20_500, max: 21_700 }),
  system: fc.constantFrom('Linux', 'Darwin'),
  ...{ release: text, version: text, machine: text },
});

const TASK = 'Fix <b>“café”</b> & {{ more }} 😀\n';
const COMMANDS = [
  'echo $PAGER $TQDM_DISABLE',
  'true',
  String.raw`printf 'a\r\nb\rc <é😀> \047"\\ \377\n\n'; exit 3`,
  'for i in $(seq 9999); do printf 😀; done',
  'seq 50000',
  SUBMIT,
];

function scriptFor({ actions, action_regex }): Answer[] {
  if (actions === 'tool') return [...COMMANDS];
  const write = (command) =>
    action_regex
      .replace('\\s*\\n', '\n')
      .replace('\\n', '\n')
      .replace('(.*?)', () => command);
  const replies = ['No command.', `${write('a')}\n${write('b')}`, ...COMMANDS.map(write)];
  return replies.map((content) => ({ message: { role: 'assistant', content } }));
}

/** What the policy was told by the last call. v2 drops a malformed reply, so the script goes by calls and not by turns. */
async function converse<Config extends Parameters<typeof scriptFor>[0]>(
  configs: Config[],
  play: (urls: string[]) => Promise<unknown>,
) {
  const policies = await Promise.all(
    configs.map((config) => {
      const script = scriptFor(config);
      return startPolicy(() => script.shift());
    }),
  );
  await play(policies.map(({ url }) => url)).finally(() => policies.forEach((policy) => policy.close()));
  return policies.map(({ calls }) =>
    calls
      .at(-1)
      .body.messages.flatMap(({ role, content }) => (role === 'assistant' ? [] : { role, content })),
  );
}

skipping(
  pythons.length > 0 ? undefined : 'TRIALFLOW_TEST_MINI_PYTHONS names no Python with mini-swe-agent',
).describe('the real mini-swe-agent', () => {
  // Jest refuses a file without a test, even one that is skipped.
  for (const python of pythons.length > 0 ? pythons : ['python3']) {
    test(
      `renders every template as we do: ${python}`,
      async () => {
        const configs = await shipped(python);
        const samples = fc.sample(variables, { numRuns: 50, seed: 1 });
        const own = configs.flatMap(({ templates, variables: settings }) =>
          Object.values(templates).map((source) => ({ source, settings })),
        );
        const render = [...own, ...CASES.map(([, source]) => ({ source, settings: VARIABLES }))];
        const { rendered } = await ask(python, { render, samples });
        expect(own.length).toBeGreaterThan(0);
        for (const [index, { source, settings }] of render.entries()) {
          const ours = compileJinja(source);
          expect(samples.map((sample) => ours({ ...settings, ...sample }))).toEqual(rendered[index]);
        }
        process.stderr.write(
          `${configs.length} configs, ${own.length} templates, equal for ${samples.length} inputs\n`,
        );
      },
      LONG_MS,
    );

    test(
      `tells the policy what we tell it: ${python}`,
      async () => {
        // One for each way of acting.
        const prompted = (await shipped(python)).filter(({ templates }) => templates.instance !== undefined);
        const configs = [...new Map(prompted.map((config) => [config.action_regex, config])).values()];
        const theirs = await converse(configs, (urls) => {
          const play = configs.map(({ file, actions }, index) => ({
            file,
            base_url: urls[index],
            task: TASK,
            is_text: actions === 'text',
          }));
          return ask(python, { play });
        });
        const common = [
          makeTask({ 'instruction.md': TASK }),
          '--model',
          'm',
          '--sandbox',
          'local',
          '--data-dir',
          tempDir(),
        ];
        const ours = await converse(configs, (urls) =>
          Promise.all(
            configs.map(({ file }, index) =>
              runCli(['run', ...common, '--base-url', urls[index], '--agent-config', file]),
            ),
          ),
        );
        // A template that quotes the error quotes our own sentence.
        const comparable = (told) =>
          told.map(({ role, content }) => ({ role, content: content.replace(/<error>.*<\/error>/s, '') }));
        for (const [index, { file }] of configs.entries()) {
          expect(theirs[index].length).toBeGreaterThan(COMMANDS.length);
          expect({ [basename(file)]: comparable(ours[index]) }).toEqual({
            [basename(file)]: comparable(theirs[index]),
          });
        }
        process.stderr.write(`${configs.length} equal conversations\n`);
      },
      LONG_MS,
    );
  }
});
