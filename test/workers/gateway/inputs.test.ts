/** What a request brings: its instruction, prompt, variables, metadata and task. */
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { pack } from 'tar-stream';
import { buffer } from 'node:stream/consumers';
import { sha256 } from '../../../core/digest';
import { startPolicy, toolCall } from '../../support/policy';
import { ROOT, runCli } from '../../support/processes';
import { makeTask, tempDir, writeFiles } from '../../support/tasks';
import { HELLO, useDeployment } from '../../support/trials';

const SECRET = 'sk-"very"-secret';
const env = { HOST_KEY: SECRET, USER_MODEL: 'user', USER_MODEL_URL: '' };
let user: Awaited<ReturnType<typeof startPolicy>>;
beforeAll(async () => {
  user = await startPolicy(async ({ body: { messages } }) => {
    if (messages[1].content === 'down?') return { status: 503 };
    await new Promise((resolve) => setTimeout(resolve, messages[1].content === 'slow?' ? 4000 : 0));
    return { message: { role: 'assistant', content: messages[0].content } };
  });
  env.USER_MODEL_URL = user.url;
});
afterAll(() => user.close());
const { deployment, trial } = useDeployment({
  sandbox: 'local',
  env,
  flags: ['--allow-env', 'HOST_KEY', '--tools', join(ROOT, 'examples/tools/with-user.yaml')],
});

test.each(['bash', 'tool'])(
  "the %s agent gets a request's instruction, prompt and variables, and no secret's value",
  async (name) => {
    const inputs = {
      instruction: 'Do {{ this }}.',
      system_prompt: 'Be brief.',
      env: { HINT: '$(a) b', API_KEY: '${HOST_KEY}' },
      metadata: { level: 3 },
    };
    const script = [
      'echo "$HINT $API_KEY ${#API_KEY}"',
      HELLO,
      { message: { role: 'assistant', content: 'Done.' } },
    ];
    const { id, result, messages } = await trial(script, { ...inputs, agent: { name } });
    expect(result.reward).toBe(1);
    expect(messages.slice(0, 2).map(({ content }) => content)).toEqual(['Be brief.', 'Do {{ this }}.']);
    expect(messages[3].content).toContain(`$(a) b \${HOST_KEY} ${SECRET.length}`);
    expect((await deployment.http('GET', `/v1/trials/${id}/request`)).body.request).toMatchObject(inputs);
    const stored = ['request.json', 'trajectory.json', 'result.json'].map((file) =>
      readFileSync(join(deployment.trialsDir, id, file), 'utf8'),
    );
    expect(
      [
        await deployment.historyText(id),
        ...stored,
        ...deployment.processes.map(({ output }) => output.stderr),
      ].join(),
    ).not.toContain('very');
  },
);

test('a program gets them too', async () => {
  const command = 'cat "$TRIALFLOW_SYSTEM_PROMPT_FILE" "$TRIALFLOW_INSTRUCTION_FILE"; echo "$KEY"';
  const { entries } = await trial([], {
    agent: { name: 'program', command },
    instruction: 'b',
    system_prompt: 'a',
    env: { KEY: '${HOST_KEY}' },
  });
  expect(entries.find(({ type }) => type === 'exit').data.log).toBe('ab${HOST_KEY}\n');
});

test('inputs that cannot be honoured are refused by name', async () => {
  const { result } = await trial([], { env: { A: '${HOME}' } });
  expect(result.error).toEqual({ kind: 'task', message: expect.stringContaining('--allow-env HOME') });
  const policy = { base_url: user.url, model: 'm' };
  for (const [request, cause] of [
    [{ instruction: ' \n' }, 'instruction: must not be blank'],
    [{ env: { A: 1 } }, 'env.A'],
    [{ metadata: { a: 'x'.repeat(2 ** 20) } }, 'metadata: must be under'],
    [{ system_prompt: 'x', agent: { name: 'codex' } }, 'its own system prompt'],
    [{ agent: { idle_timeout_sec: 5 } }, 'idle_timeout_sec needs'],
  ] as const)
    expect(
      (await deployment.http('PUT', '/v1/trials/bad', { task: 'hello', policy, ...request })).body.error
        .message,
    ).toContain(cause);
});

test("large inputs stay out of a group's history and its members', and still tell requests apart", async () => {
  const policy = await startPolicy([HELLO]);
  const request = { n: 2, policy: policy.spec, instruction: 'A long story. '.repeat(50_000) };
  await deployment.submitGroup('long', request);
  const again = (more) => deployment.http('PUT', '/v1/groups/long', { task: 'hello', ...request, ...more });
  expect([
    (await again({})).status,
    (await again({ instruction: `${request.instruction}!` })).status,
  ]).toEqual([200, 409]);
  expect((await deployment.groupResult('long').finally(policy.close)).rewards).toEqual([1, 1]);
  expect([(await again({})).status, (await again({ metadata: {} })).status]).toEqual([200, 409]);
  expect(policy.calls.map(({ body }) => sha256(body.messages[1].content))).toEqual(
    Array(4).fill(sha256(request.instruction)),
  );
  for (const id of ['long', 'long.1']) {
    const history = await deployment.historyText(id);
    expect([history.includes(policy.url), history.includes('A long story')]).toEqual([true, false]);
  }
});

test("the simulated user knows the trial, and neither its time nor its outage is the policy's", async () => {
  const asking = (question) => [
    { message: toolCall('ask_user', JSON.stringify({ question })) },
    HELLO,
    { message: { role: 'assistant', content: '' } },
  ];
  const request = {
    agent: { name: 'tool' },
    metadata: { user_knows: 'the word is hello' },
    limits: { agent_timeout_sec: 3 },
  };
  const [slow, down] = await Promise.all([trial(asking('slow?'), request), trial(asking('down?'), request)]);
  expect(slow.result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
  expect(slow.messages[3].content).toMatch(/Write "hello".*the word is hello.*turn 1/s);
  expect(down.result).toMatchObject({
    reward: null,
    error: { message: expect.stringContaining('answered 503') },
  });
});

test("a dataset's rows bring only the inputs that are asked for", async () => {
  const policy = await startPolicy([]);
  const rows = [
    { instance_id: 'hello', instruction: 'One.', prompt: 'Unused.' },
    {
      prompt: [
        { role: 'system', content: 'Sys.' },
        { role: 'user', content: 'Two.' },
      ],
      extra_info: JSON.stringify({ task: 'hello', instruction: null }),
    },
  ];
  const file = join(
    writeFiles(tempDir(), { 'rows.jsonl': rows.map((row) => JSON.stringify(row)).join('\n') }),
    'rows.jsonl',
  );
  const run = async (...flags) => {
    const { stderr } = await runCli([
      'run',
      file,
      '--data-dir',
      dirname(file),
      '--url',
      deployment.url,
      '--base-url',
      policy.url,
      '--model',
      'm',
      ...flags,
    ]);
    return {
      stderr,
      asked: policy.calls
        .splice(0)
        .map(({ body }) => body.messages.map(({ content }) => content.slice(0, 5)).join())
        .sort(),
    };
  };
  expect(await run()).toEqual({
    stderr: expect.stringContaining('--from-row instruction'),
    asked: ['You a,Write', 'You a,Write'],
  });
  expect(
    (await run('--from-row', 'instruction', '--from-row', 'prompt').finally(policy.close)).asked,
  ).toEqual(['Sys.,Two.', 'You a,One.']);
});

describe('task upload', () => {
  let open: typeof deployment;
  beforeAll(async () => void (open = await deployment.addGateway({ flags: ['--allow-task-upload'] })));
  const tarOf = (...args: string[]) => execFileSync('tar', ['-cf', '-', ...args]);
  async function upload(body: Buffer, { url } = open) {
    const response = await fetch(`${url}/v1/tasks`, { method: 'PUT', body });
    return { status: response.status, ...(await response.json()) };
  }
  function crafted(...headers) {
    const archive = pack();
    for (const header of headers) archive.entry({ ...header }, header.type ? undefined : '\n');
    archive.finalize();
    return buffer(archive);
  }

  test('gives a name that runs, regrades and is found again', async () => {
    const dir = makeTask({ 'environment/a': 'a', 'task.toml': '[environment]\ncpus = 2\n' });
    symlinkSync('a', join(dir, 'environment/b'));
    const tar = tarOf('-C', dir, '.');
    expect(await upload(tar, deployment)).toMatchObject({
      status: 403,
      error: { message: expect.stringContaining('--allow-task-upload') },
    });
    const { task, warnings } = await upload(tar);
    expect(warnings).toEqual([expect.stringContaining('environment.cpus')]);
    expect((await upload(tarOf('-C', dirname(dir), basename(dir)))).task).toBe(task);
    expect((await deployment.http('GET', `/v1/tasks/sha256:${sha256(tar)}`)).body).toEqual({ task });

    const result = await deployment.run('uploaded', { task, agent: { name: 'oracle' } });
    expect(result).toMatchObject({ reward: 1, task, task_sha256: task.slice('sha256:'.length) });
    expect((await deployment.cli(['regrade', 'uploaded']).exited).stdout).toMatch(/uploaded +1 +1/);
    const unknown = { task: `sha256:${'0'.repeat(64)}`, agent: { name: 'nop' } };
    expect((await deployment.http('PUT', '/v1/trials/unknown', unknown)).status).toBe(404);
  });

  test('refuses what is no task, too large or leads outside, and keeps nothing of it', async () => {
    const outside = tempDir();
    const [toml, link] = [{ name: 'task.toml' }, (name, linkname) => ({ name, type: 'symlink', linkname })];
    const whole = await crafted(toml);
    // A header alone, whose size is past the limit.
    const announced = execFileSync('sh', ['-c', 'truncate -s 1G big; tar -cf - big | head -c 512'], {
      cwd: tempDir(),
    });
    for (const [tar, status, cause] of [
      [tarOf('-C', makeTask({ 'task.toml': 'a = ' }), '.'), 400, /^(Invalid |Cannot \w+ )?task\.toml/],
      [tarOf('-C', makeTask({ 'tests/test.sh': null }), '.'), 400, /test\.sh/],
      [gzipSync(tarOf('-C', makeTask(), '.')), 400, /not compressed/],
      [whole.subarray(0, 100), 400, /Cannot unpack/],
      [Buffer.alloc(0), 400, /no task\.toml/],
      [await crafted(toml, { name: '../up' }), 400, /leads out/],
      [await crafted(toml, { name: `${outside}/abs` }), 400, /leads out/],
      [await crafted(toml, link('out', outside), { name: 'out/through' }), 400, /both a link and a folder/],
      [await crafted(toml, link('instruction.md', '/etc/passwd')), 400, /not a link/],
      [await crafted(toml, link('environment/.env', '/etc/passwd')), 400, /nothing inside/],
      [await crafted(toml, { name: 'copy', type: 'link', linkname: '/etc/passwd' }), 400, /leads out/],
      [await crafted(toml, { name: 'pipe', type: 'fifo' }), 400, /not a file/],
      [announced, 413, /512 MiB/],
      [await crafted(...Array.from({ length: 20_001 }, (_, n) => link(`l${n}`, 'a'))), 413, /20000 files/],
    ] as const)
      expect(await upload(tar)).toMatchObject({ status, error: { message: expect.stringMatching(cause) } });
    expect(readdirSync(outside)).toEqual([]);
    expect(
      readdirSync(join(deployment.dataDir, 'pinned-tasks')).filter((name) => name.startsWith('.')),
    ).toEqual([]);
  });
});
