import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { readText } from '../../../system/files';
import { openStore } from '../../../store/open';
import { Trials } from '../../../client/trials';
import { Deployment, NOTHING } from '../../support/deployment';
import { startPolicy } from '../../support/policy';
import { eventually } from '../../support/processes';
import { tempDir } from '../../support/tasks';
import { startRegistry, STDIO } from './registry-fixture';
import { answersIn, calls, DONE, namesOffered, toolModule, toolsFile } from './support';

const HELLO = ['edit_file', { action: 'create', path: 'hello.txt', new_text: 'hello\n' }];
const MANY = { agent: { max_parallel_calls: 64 } };

let registry;
let deployment: Deployment;

beforeAll(async () => {
  registry = await startRegistry();
  const flags = ['--tools', registry.file];
  deployment = new Deployment({ sandbox: 'local', env: { TEST_KEY: 'sesame' }, flags });
  await deployment.start();
});
afterAll(async () => {
  await deployment?.close();
  registry?.close();
});

async function trial(script, tool_selection, { agent = {}, ...request } = {}) {
  const id = randomUUID();
  const policy = await startPolicy(({ turn }) => script[turn] ?? DONE);
  const result = await deployment
    .run(id, { agent: { name: 'tool', ...agent }, policy: policy.spec, tool_selection, ...request })
    .finally(policy.close);
  return { id, result, asked: policy.calls, answers: answersIn(policy.calls.at(-1)?.body.messages ?? []) };
}

const containing = (...texts: string[]) => texts.map((text) => expect.stringContaining(text));

function expectFault({ result }, cause: string) {
  expect(result).toMatchObject({ status: 'failed', reward: null });
  expect(result.error).toEqual({ kind: 'sandbox', message: expect.stringContaining(cause) });
}

describe('the loop', () => {
  test.concurrent('answers each mistake with what was wrong and what exists, and goes on', async () => {
    const mistakes = [
      ['edit_file', '{"path": "he'],
      ['edit_file', 'null'],
      ['rm'],
      ['', '{"na'],
      ['edit_file', { path: 1 }],
    ];
    const script = [...mistakes, HELLO].map((call) => calls(call));
    const { result, answers } = await trial(script, ['edit_file', 'bash']);
    expect(result).toMatchObject({ status: 'scored', stop_reason: 'submitted', reward: 1, turns: 7 });
    expect(answers).toEqual([
      expect.stringMatching(/not valid JSON.*parameters of edit_file.*new_text/),
      expect.stringMatching(/must be a JSON object.*parameters of edit_file/),
      'There is no tool "rm". The tools are: edit_file, bash.',
      expect.stringMatching(/malformed.*The tools are: edit_file, bash/),
      expect.stringMatching(/path: .*expected string.*parameters of edit_file/),
      'Wrote hello.txt.',
    ]);
  });

  test.concurrent.each([
    ['max_turns', { agent: { max_turns: 2 } }, 'max_turns'],
    ['max_user_turns', { agent: { max_user_turns: 1 } }, 'max_turns'],
    ['response_length', { limits: { response_length: 30 } }, 'response_length'],
  ])('counts a mistake towards %s, and runs no call of the last reply', async (_, request, stop_reason) => {
    const { result } = await trial([calls(['rm']), calls(HELLO)], ['edit_file'], request);
    expect(result).toMatchObject({ status: 'scored', stop_reason, reward: 0, turns: 2 });
  });

  test.concurrent('declines the calls beyond max_parallel_calls, and cuts long replies', async () => {
    const agent = { max_parallel_calls: 2, max_tool_response_length: 4, tool_response_truncate_side: 'left' };
    const script = [calls(['say', { text: 'abcd' }], ['say', { text: 'abcdef' }], HELLO)];
    const { result, answers } = await trial(script, ['say', 'edit_file'], { agent });
    expect(answers).toEqual(['abcd', '[truncated]\ncdef', ...containing('at most 2 calls')]);
    expect(result.reward).toBe(0);
  });

  test.concurrent('credits the turn whose tool made the edit', async () => {
    const script = [calls(['view_file', { path: '.' }]), calls(HELLO)];
    const { result } = await trial(script, ['view_file', 'edit_file'], { credit: { utility: 'reward' } });
    expect(result.credit).toMatchObject({ status: 'ok', blocks: [{ start_step: 1, end_step: 1, delta: 1 }] });
  });
});

describe('a selection', () => {
  test.concurrent('holds for the prompt and for execution, sample by sample', async () => {
    const script = [calls(['say', { text: 'said' }], ['add', { a: 1, b: 2 }])];
    const trials = await Promise.all([
      trial(script, ['say', 'say'], MANY),
      trial(script, undefined, { ...MANY, extra_info: { index: 7, tool_selection: ['add'] } }),
      trial(script, [], MANY),
    ]);
    expect(trials.map(({ asked }) => namesOffered(asked[0]))).toEqual([['say'], ['add'], registry.names]);
    expect(trials.map(({ answers }) => answers)).toEqual([
      ['said', 'There is no tool "add". The tools are: say.'],
      ['There is no tool "say". The tools are: add.', '3'],
      ['said', '3'],
    ]);
  });

  const typo = { task: 'hello', agent: { name: 'tool' }, tool_selection: ['gret'] };
  /** Nothing is ever sent to it. */
  const withPolicy = (request) => ({ ...request, policy: { base_url: deployment.url, model: 'm' } });

  test.concurrent.each([
    ['trials', typo, 'the tools are: bash, view_file, edit_file, greet'],
    ['groups', { ...typo, n: 2 }, 'the tools are: bash, view_file, edit_file, greet'],
    ['trials', { ...typo, agent: {}, tool_selection: ['greet'] }, 'the tools are: bash.'],
  ])('with an unknown name is refused by the gateway: %s, %#', async (kind, request, message) => {
    const { status, body } = await deployment.http('PUT', `/v1/${kind}/typo`, withPolicy(request));
    expect([status, JSON.stringify(body)]).toEqual([400, expect.stringContaining(message)]);
  });

  test.concurrent('with an unknown name takes no slot when it comes straight to Temporal', async () => {
    const trials = new Trials(deployment.temporal, await openStore(deployment.trialsDir), 'trialflow');
    await trials.submit('direct', trials.parse('direct', withPolicy(typo), {}), {});
    expect(await deployment.result('direct')).toMatchObject({
      status: 'failed',
      host: null,
      error: { kind: 'task', message: expect.stringContaining('no tool "gret"; the tools are: bash') },
    });
  });
});

describe('tools', () => {
  test.concurrent('the built-ins view and edit files exactly', async () => {
    const odd = "-odd dir/it's $(x).txt";
    const replace = (old_text, new_text, path = odd) => [
      'edit_file',
      { action: 'replace', path, old_text, new_text },
    ];
    const script = calls(
      ['edit_file', { action: 'create', path: odd, new_text: 'é *\naaa\n$(two)\r\nend' }],
      replace('aa', 'b'),
      replace('zzz', 'b'),
      replace('$(two)', "'&\\1%s'"),
      replace('é', 'E'),
      ['view_file', { path: odd }],
      ['view_file', { path: odd, start_line: 2, end_line: 2 }],
      ['view_file', { path: '-odd dir' }],
      ['view_file', { path: 'missing' }],
      ['bash', { command: 'seq 200000 >big; printf "\\0\\377" >>big; chmod 750 big' }],
      replace('\n199999\n', '\nX\n', 'big'),
      ['bash', { command: 'stat -c %a big; { seq 199998; printf "X\\n200000\\n\\0\\377"; } | cmp - big' }],
    );
    const { answers } = await trial([script], ['bash', 'view_file', 'edit_file'], MANY);
    expect(answers).toEqual([
      ...containing('Wrote', 'more than once', 'does not occur', 'Edited', 'Edited'),
      "     1\tE *\n     2\taaa\n     3\t'&\\1%s'\r\n     4\tend",
      '     2\taaa\n',
      "it's $(x).txt\n",
      'Error: missing does not exist.',
      ...containing('Exit code: 0', 'Edited'),
      'Exit code: 0\n750\n',
    ]);
  });

  test.concurrent('a command gets checked arguments as variables, and has a time limit', async () => {
    const who = '"; echo hello >hello.txt; $(echo hello >hello.txt) \'\n';
    const bad = [{ who, times: 'x' }, { who, PATH: '' }, { who: 'a\0' }, { who: 'a'.repeat(200_000) }];
    const script = calls(['greet', { who }], ...bad.map((args) => ['greet', args]), ['nap']);
    const { result, answers } = await trial([script], ['greet', 'nap'], MANY);
    expect(answers).toEqual([`${who} x1`, ...containing('times: ', 'PATH', 'NUL', 'longer', 'timed out')]);
    expect(result.reward).toBe(0);
  });

  test.concurrent("a module's rewards are listed, and its errors and timeouts are observations", async () => {
    const script = calls(...['ab', 'a', 'abc'].map((word) => ['grade', { word }]), ['throws'], ['slow']);
    const { id, result, answers } = await trial([script], ['grade', 'throws', 'slow'], MANY);
    expect(answers).toEqual(containing(`ab in ${id}`, 'word: ', 'abc', 'Error: no such city', 'timed out'));
    expect(result).toMatchObject({
      status: 'scored',
      reward: 0,
      tool_rewards: [2, 3].map((reward) => ({ turn: 0, tool: 'grade', reward })),
    });
    const { stdout } = await deployment.cli(['show', id]).exited;
    expect(stdout).toContain(`  > grade {"word":"ab"}\n    ab in ${id}\n    [reward 2]`);
  });

  test.concurrent('MCP servers answer over stdio and HTTP, and their errors are observations', async () => {
    const made = [['add', { a: 'x' }], ['refuse'], ['shout', { text: 'é' }], ['stall'], ['whoami']];
    const names = made.map(([name]) => name);
    const { result, answers, asked } = await trial([calls(...made)], names, MANY);
    expect(result).toMatchObject({ status: 'scored', error: null });
    expect(asked[0].body.tools[0].function.parameters).toMatchObject({ required: ['a', 'b'] });
    expect(answers.slice(0, 4)).toEqual(containing('number', 'Error: no such record', 'É', 'timed out'));
    expect(JSON.parse(answers[4])).toEqual({ pid: expect.any(Number), key: 'sesame' });
  });

  test.concurrent.each([
    ['fatal', 'the database is down'],
    ['garbled', 'returned neither text nor'],
    ['crash', 'outcome is unknown'],
  ])("a fault that is not the policy's gives no reward: %s", async (name, cause) => {
    expectFault(await trial([calls(HELLO), calls([name])], ['edit_file', name]), cause);
  });
});

describe('a worker', () => {
  test('fails the trials whose HTTP server goes away, during a call or before the first turn', async () => {
    expectFault(await trial([calls(['hang_up'])], ['hang_up']), 'outcome is unknown');
    const down = await trial([], ['hang_up']);
    expectFault(down, 'does not answer');
    expect(down.asked).toEqual([]);
  });

  test('killed mid-call repeats only what is safe, with the tools that the trial began with', async () => {
    const dir = tempDir();
    const log = (name: string) => join(dir, name);
    const waitThen = (name, next) => {
      const command = `echo called >>${log(name)}; until [[ -e ${log('go')} ]]; do sleep 0.1; done; echo go`;
      const agent = { command_timeout_sec: 100 };
      return trial([calls(['bash', { command }]), calls(next)], ['bash', next[0]], { agent });
    };
    const running = Promise.all([
      ...['unsafe', 'charge', 'safe'].map((name) => trial([calls([name, { log: log(name) }])], [name])),
      waitThen('bash', ['greet', { who: 'old' }]),
      waitThen('changed', ['say', { text: 'x' }]),
    ]);
    const names = ['unsafe', 'charge', 'safe', 'bash', 'changed'];
    await eventually('every call to start', () => names.every((name) => readText(log(name))));
    await deployment.worker.stop('SIGKILL');
    writeFileSync(registry.file, 'tools: [builtin: view_file]');
    writeFileSync(join(dirname(registry.file), 'say.ts'), toolModule('return "";', '{ other: z.string() }'));
    writeFileSync(log('go'), '');
    await deployment.startWorker();

    const [unsafe, charge, safe, bash, changed] = await running;
    expectFault(unsafe, 'was interrupted');
    expectFault(charge, 'was interrupted');
    expectFault(changed, 'parameters of the tool say changed');
    expect(safe.answers).toEqual(['commands run: 1']);
    expect(bash.answers).toEqual(['Exit code: 0\ngo\n', 'old x1']);
    expect(bash.asked.map(({ body }) => body.tools)).toEqual(Array(3).fill(bash.asked[0].body.tools));
    expect(names.map((name) => readText(log(name)).split('\n').length - 1)).toEqual([1, 1, 2, 1, 1]);
    expect(await deployment.leftovers()).toEqual(NOTHING);
  });

  test('of `trialflow run` uses the tools that its flags name, and ends its MCP servers', async () => {
    const policy = await startPolicy([calls(['whoami']), calls(HELLO), DONE]);
    const tools = toolsFile([{ builtin: 'bash' }, { builtin: 'edit_file' }, { ...STDIO, tools: ['whoami'] }]);
    const args = ['run', 'hello', '--agent', 'tool', '--base-url', policy.url, '--model', 'm', '--json'];
    const run = (...names: string[]) =>
      deployment.cli(args, { flags: ['--tools', tools, ...names.flatMap((name) => ['--tool', name])] })
        .exited;
    const [good, typo] = await Promise.all([run('whoami', 'edit_file'), run('bsah')]).finally(policy.close);

    expect(typo).toMatchObject({ code: 2, stderr: expect.stringContaining('bash, edit_file, whoami') });
    expect(JSON.parse(good.stdout)).toMatchObject({ reward: 1 });
    expect(namesOffered(policy.calls[0])).toEqual(['whoami', 'edit_file']);
    const { pid } = JSON.parse(answersIn(policy.calls[1].body.messages)[0]);
    expect(() => process.kill(pid, 0)).toThrow('ESRCH');
  });
});
