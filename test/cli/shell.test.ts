import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough, Readable } from 'node:stream';
import { createProvider } from '../../activities/sandbox/providers';
import { receiveOutput } from '../../activities/sandbox/terminal/streams';
import { Deployment } from '../support/deployment';
import { stall, startPolicy, SUBMIT } from '../support/policy';
import { eventually, ROOT, withoutOperatorSettings } from '../support/processes';
import { isInSet, whyMissing } from '../support/sandboxes';
import { needsSandbox } from '../support/skip';
import { prebuilt } from '../support/stage';

const KINDS = ['bubblewrap', 'docker', 'apptainer', 'kubernetes'].filter(isInSet);
const { TRIALFLOW_IMAGES_DIR } = process.env;
const deployment = new Deployment({ sandbox: 'local', env: { TRIALFLOW_IMAGES_DIR } });
const host = { ...deployment.hosts[0], pidsLimit: 128, imagesDir: TRIALFLOW_IMAGES_DIR };

const SCRIPTS = {
  edits: ['echo one >a', 'sleep 60 >/dev/null & echo $! >pid', 'kill $(<pid); echo two >a'],
  lacks: ['mkdir bin; ln -s /bin/false bin/script', 'ln -s /bin/false bin/python3'],
  outside: ['echo kept >/var/tmp/outside'],
};
const checkpoints = { every_turns: 1 };
let policy;

function shell(args: string[], { sandbox = 'local', onTerminal = false, input = undefined } = {}) {
  const flags = ['--data-dir', host.dataDir, '--trials-dir', deployment.trialsDir, '--sandbox', sandbox];
  const [program, ...argv] = [
    ...(onTerminal ? ['python3', join(__dirname, 'on_terminal.py')] : []),
    ...[process.execPath, join(ROOT, 'dist/cli/main.js'), 'shell', ...flags, ...args],
  ];
  const child = spawn(program, argv, { env: { ...withoutOperatorSettings(), TRIALFLOW_IMAGES_DIR } });
  const output = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr'])
    child[name].setEncoding('latin1').on('data', (chunk) => (output[name] += chunk));
  child.stdin.on('error', () => undefined);
  if (input !== undefined) child.stdin.end(input);
  let seen = 0;
  return {
    child,
    exited: once(child, 'close').then(([code]) => ({ ...output, code })),
    /** Waits for `text` in what it has printed since the last one. */
    async type(keys: string, text: string) {
      child.stdin.write(keys);
      // The expectation shows what came instead.
      await eventually(text, () => output.stdout.includes(text, seen) || child.exitCode !== null).catch(
        () => undefined,
      );
      expect(output.stdout.slice(seen) + output.stderr).toContain(text);
      seen = output.stdout.indexOf(text, seen) + text.length;
    },
  };
}

const ask = (args: string[], script: string) => shell([...args, '--', 'bash', '-c', script]).exited;

async function sandboxesOf(kind: string) {
  const provider = createProvider(kind, host);
  const refs = await provider.list().finally(() => provider.close());
  return refs.filter(({ trialId }) => trialId.startsWith('_shell-'));
}

beforeAll(async () => {
  policy = await startPolicy(({ turn, body: { model } }) =>
    model === 'stalls' ? (turn < 1 ? SCRIPTS.edits[0] : stall()) : (SCRIPTS[model][turn] ?? SUBMIT),
  );
  const edited = deployment.addTask('edited', { 'environment/given': 'pinned\n' });
  deployment.addTask('isolated', prebuilt('workdir = "/tmp"\n[agent]\nuser = "daemon"'));
  await deployment.start();
  const request = { task: 'edited', policy: { ...policy.spec, model: 'edits' } };
  const env = { GREETING: `it's "$(here)"`, API_KEY: 'hidden' };
  await Promise.all([
    deployment.run('local', { ...request, checkpoints, env }),
    deployment.run('patched', request),
  ]);
  rmSync(edited, { recursive: true });
});

afterAll(async () => {
  policy?.close();
  await deployment.close();
});

// The cluster's set has this suite for the last part alone.
(isInSet('local') ? describe : describe.skip)('trialflow shell', () => {
  test("has the trial's files, task and variables, at its end or before a turn", async () => {
    const script = 'cat a given; echo "$GREETING ${API_KEY-unset}"';
    const [end, earlier] = await Promise.all([ask(['local'], script), ask(['local', '--turn', '2'], script)]);
    expect(end).toEqual({
      code: 0,
      stdout: `two\npinned\nit's "$(here)" unset\n`,
      stderr: 'trialflow: Secrets are not stored, so these are unset: API_KEY.\n',
    });
    expect(earlier.stdout).toMatch(/^one\n/);
    expect(earlier.stderr).toContain('not exact: its process sleep was running');
  });

  test('falls back on the patch, also for a fork that has only inherited checkpoints', async () => {
    await deployment.run('fork', { task: undefined, fork_of: { trial: 'local', turn: 1 }, env: {} });
    for (const { stdout, stderr } of await Promise.all([ask(['patched'], 'cat a'), ask(['fork'], 'cat a')])) {
      expect(stdout).toBe('two\n');
      expect(stderr).toContain('Only the workspace');
    }
  });

  test('takes the latest checkpoint of a running or cancelled trial, and reads a piped script', async () => {
    await deployment.submit('stalls', { policy: { ...policy.spec, model: 'stalls' }, checkpoints });
    await eventually('its checkpoint', async () =>
      (await deployment.http('GET', '/v1/trials/stalls/checkpoints')).body.turns?.includes(1),
    );
    const running = await shell(['stalls'], { input: 'cat a; exit 4\n' }).exited;
    expect(running).toEqual({ code: 4, stdout: 'one\n', stderr: expect.stringContaining('not finished') });
    await deployment.cancel('stalls');
    await deployment.result('stalls');
    expect((await ask(['stalls'], 'true')).stderr).toMatch(/was cancelled.*before turn 1/);
  });

  test.each([
    [['nobody'], 'has no trial "nobody"'],
    [['local', '--turn', '9'], 'These turns have one: 0 to 3.'],
    [['local', '--turn', '1.5'], 'must be a whole number'],
  ])('refuses %j', async (args, message) => {
    expect(await ask(args, 'true')).toEqual({
      code: 2,
      stdout: '',
      stderr: expect.stringContaining(message),
    });
  });

  test('is reaped after SIGKILL and not before, and cleans up on other signals', async () => {
    const [killed, ended, hungUp] = [false, false, true].map((onTerminal) =>
      shell(['local', '--', 'cat'], { onTerminal }),
    );
    await Promise.all([killed, ended, hungUp].map((each) => each.type('up\n', 'up')));
    await eventually('three sandboxes', async () => (await sandboxesOf('local')).length === 3);
    killed.child.kill('SIGKILL');
    await deployment.worker.logged('Reaped a sandbox that had no slot');
    await ended.type('still\n', 'still');
    ended.child.kill('SIGTERM');
    hungUp.child.kill('SIGUSR2');
    expect((await ended.exited).code).toBe(143);
    await hungUp.exited;
    expect(await sandboxesOf('local')).toEqual([]);
  });

  test("takes Python's terminal where script is of no use, and does without where both are", async () => {
    const env = { PATH: `bin:${process.env.PATH}` };
    await deployment.run('lacks', { policy: { ...policy.spec, model: 'lacks' }, checkpoints, env });
    const [python, bare] = [['--turn', '1'], []].map((at) => shell(['lacks', ...at], { onTerminal: true }));
    await python.type('', '] ');
    await python.type('stty size; exit 6\r', '30 100');
    await bare.type('', 'cannot open a terminal');
    await bare.type('echo =$((6 * 7)); exit 7\r', '=42');
    expect([(await python.exited).code, (await bare.exited).code]).toEqual([6, 7]);
  });

  test('ends as a shell would if the command is missing, or its output is closed', async () => {
    const [missing, endless] = [shell(['patched', '--', 'no-such']), shell(['patched', '--', 'yes'])];
    await endless.type('', 'y');
    endless.child.stdout.destroy();
    expect(await missing.exited).toMatchObject({ code: 127, stderr: expect.stringContaining('no-such') });
    expect((await endless.exited).code).toBe(141);
    expect(await sandboxesOf('local')).toEqual([]);
  });

  test('finds the end of the output wherever it is split', async () => {
    const sent = Buffer.from('a\xff\xffwo\xffword042', 'latin1');
    for (let at = 1; at < sent.length; at++) {
      const to = new PassThrough();
      expect(await receiveOutput(Readable.from([sent.subarray(0, at), sent.subarray(at)]), to, 'word')).toBe(
        42,
      );
      expect(to.read().toString('latin1')).toBe('a\xff\xffwo');
    }
  });
});

let isolated: Promise<string>;
/** One trial's checkpoints serve every back end that has a root filesystem. */
function trialFor(kind: string) {
  if (kind === 'local') return 'local';
  const sandbox = KINDS.find((each) => !whyMissing(each));
  const args = ['run', 'isolated', '--base-url', policy.url, '--model', 'outside', '--checkpoint-every', '1'];
  return (isolated ??= deployment
    .cli([...args, '--json'], { flags: ['--sandbox', sandbox] })
    .exited.then(({ stdout }) => JSON.parse(stdout).id));
}

for (const sandbox of ['local', ...KINDS].filter(isInSet))
  (sandbox === 'local' ? describe : needsSandbox(sandbox).describe)(`a shell on ${sandbox}`, () => {
    test("passes a command's streams and exit code through, and waits for nothing that it left", async () => {
      const input = randomBytes(1_000_000);
      const script = 'sleep 600 & cat >copy; cat copy; cat copy >&2; exit 3';
      const { code, stdout, stderr } = await shell([await trialFor(sandbox), '--', 'bash', '-c', script], {
        sandbox,
        input,
      }).exited;
      const sent = input.toString('latin1');
      expect([code, stdout === sent, stderr.endsWith(sent)]).toEqual([3, true, true]);
      expect(await sandboxesOf(sandbox)).toEqual([]);
    });

    test('is a terminal, with job control, line editing and a size', async () => {
      const { type, child, exited } = shell([await trialFor(sandbox)], { sandbox, onTerminal: true });
      await type('', '] ');
      if (sandbox !== 'local') await type('echo $(id -un) $PWD $(</var/tmp/outside)\r', 'daemon /tmp kept');
      await type('stty size\r', '30 100');
      child.kill('SIGUSR1');
      await type('until [[ $(stty size) == *120 ]]; do sleep 0.05; done; stty size\r', '40 120');
      await type('cho =$((6 * 7))\x01e\r', '=42');
      await type('sh -c "echo =$((7 * 7)); exec sleep 600"\r', '=49');
      await type('\x1a', 'Stopped');
      await type('kill -9 %1; wait %1; sh -c "echo =$((8 * 8)); exec sleep 600"\r', '=64');
      await type('\x03', '] ');
      await type('echo was $?; exit 5\r', 'was 130');
      expect((await exited).code).toBe(5);
      expect(await sandboxesOf(sandbox)).toEqual([]);
    });
  });
