import { expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { readEntry } from '../../../activities/programs/install';
import { Shelf } from '../../../activities/programs/shelf';
import { listDir } from '../../../system/files';
import { NOTHING } from '../../support/deployment';
import { eventually, runCli } from '../../support/processes';
import { tempDir, writeFiles } from '../../support/tasks';
import { sglang } from '../policy/mocks/sglang';
import { calling, gate, useRig } from '../policy/rig';
import { LOOP, nodeProgram, saying } from './support';

const { deployment, begin, trial } = useRig();
const entry = (text: string | Buffer, name = 'mine.yaml') =>
  join(writeFiles(tempDir(), { [name]: text }), name);

test('a version can be chosen, and a path may hold an @', () => {
  expect(readEntry('codex@0.1.2')).toMatchObject({
    name: 'codex',
    entry: { npm: '@openai/codex', version: '0.1.2' },
  });
  expect(readEntry(entry('command: x', 'me@work/mine.yml')).name).toBe('mine');
});

test('an entry saved on Windows is the same entry', () => {
  const text = 'command: |\n  one\n  two\nenv: { A: "1" }\n';
  const saved = Buffer.from(`\ufeff${text.replaceAll('\n', '\r\n')}`, 'utf16le');
  expect(readEntry(entry(saved))).toEqual(readEntry(entry(text)));
});

test.each([
  ['gemini', /no agent "gemini".*claude-code, codex/],
  ['codex@--global', /must be one version/],
  ['absent.yaml', /does not exist/],
  [entry('command: x', 'bash.yaml'), /trialflow's own/],
  [entry('command: x', 'My Agent.yaml'), /named after.*small letters/],
  [entry('comand: x'), /comand/],
  [entry('command: x\nenv: { LEVEL: 1.10 }'), /LEVEL.*quotes/],
  [entry('command: x\nnpm: a'), /version go together/],
  [entry('command: x\nnpm: a\nversion: 1.10'), /put it in quotes/],
  [entry('command: x\nnpm: --global\nversion: "1"'), /name of a package/],
  [entry('command: x\npip: a\nversion: "1"'), /needs a Python/],
  [entry('command: x\nfiles: { ../out: x }'), /inside its home/],
])('a bad entry is refused with its cause (%#)', (given, message) => {
  expect(() => readEntry(given)).toThrow(message);
});

test('an install that fails leaves what was there', async () => {
  const dataDir = tempDir();
  const file = entry('command: x\nfolder: .');
  const install = (env?) => runCli(['agents', 'install', file, '--data-dir', dataDir], env);
  expect(await install()).toMatchObject({ code: 0, stdout: 'mine is installed.\n' });
  const before = new Shelf(dataDir).get('mine');
  writeFiles(join(file, '..'), { 'mine.yaml': 'command: y\nruntime: [python]' });
  expect(await install({ PATH: '' })).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('needs micromamba or mamba or conda'),
  });
  expect(new Shelf(dataDir).get('mine')).toEqual(before);
  expect(listDir(join(dataDir, 'agents', 'files'))).toHaveLength(1);
  expect((await runCli(['agents', 'ls', '--data-dir', dataDir])).stdout).toMatch(
    /codex +[\d.]+ +not installed\nmine +- +installed/,
  );
});

test('an agent that the host lacks is named before a sandbox is made', async () => {
  const { result, id, spec } = await trial(sglang, [], { agent: { name: 'codex' } });
  const remedy = expect.stringContaining('trialflow agents install codex');
  expect(result).toMatchObject({ reward: null, host: null, error: { kind: 'task', message: remedy } });
  expect(await deployment.leftovers(id)).toEqual(NOTHING);
  const run = deployment.cli([
    'run',
    'hello',
    '--agent',
    'codex',
    '--base-url',
    spec.base_url,
    '--model',
    'm',
  ]);
  expect(await run.exited).toMatchObject({ code: 2, stderr: remedy });
  const typo = await deployment.http('PUT', '/v1/trials/typo', {
    task: 'hello',
    agent: { name: 'codx' },
    policy: spec,
  });
  expect(typo).toMatchObject({ status: 400, body: { error: { message: expect.stringContaining('codex') } } });
});

test('a running trial keeps the files that it began with', async () => {
  const { command } = nodeProgram(LOOP);
  const dir = writeFiles(tempDir(), { 'mine.yaml': JSON.stringify({ folder: 'src', command }) });
  const install = async (word) => {
    writeFiles(dir, { 'src/word': word });
    expect(await deployment.cli(['agents', 'install', join(dir, 'mine.yaml')]).exited).toMatchObject({
      code: 0,
    });
  };
  await install('hello');
  const replaced = gate();
  const script = (_, index) =>
    replaced.opened.then(() =>
      index === 0 ? calling('cp "$TRIALFLOW_AGENT_DIR/word" hello.txt') : saying('Done.'),
    );
  const begun = await begin(sglang, script, { agent: { name: 'mine' } });
  await eventually('the first call', () => begun.calls.length > 0);
  await install('later');
  replaced.open();
  expect((await begun.finish()).result.reward).toBe(1);

  await install('last');
  const { files } = new Shelf(deployment.dataDir);
  const kept = listDir(files).filter((name) => name.startsWith('mine'));
  expect(kept.map((name) => readFileSync(join(files, name, 'word'), 'utf8'))).toEqual(['last']);
});
