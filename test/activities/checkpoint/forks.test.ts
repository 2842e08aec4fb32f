import { describe, expect, test } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { listDir } from '../../../system/files';
import { stall, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { expectExact } from '../policy/exact';
import { routingRows } from '../policy/mocks/engine';
import { sglang } from '../policy/mocks/sglang';
import { calling, HELLO, repliesOf, sequenceOf, tokenizersDir, useRig } from '../policy/rig';
import { writeTokenizer } from '../policy/tokens/fixture';

const { deployment, begin, trial, routedExperts } = useRig();

const checkpoints = { every_turns: 1 };
const credit = { utility: 'reward', blocks: 'all' };
const PARENT = [
  'echo a >a.txt; git init -q .',
  'ls',
  'echo b >b.txt; mv a.txt c.txt',
  'echo wrong >hello.txt',
];

const script = (commands, version = 1) =>
  [...commands, SUBMIT].map((command) => calling(command, { version }));
const parentOf = (commands = PARENT, options = {}) =>
  trial(sglang, script(commands), { checkpoints, ...options });
const forkOf = ({ id }, turn, commands, { fork = {}, ...options } = {}) =>
  trial(sglang, script(commands, 2), { task: undefined, fork_of: { trial: id, turn, ...fork }, ...options });

const refusal = async (request) => {
  const { status, body } = await deployment.http('PUT', `/v1/trials/${randomUUID()}`, request);
  expect(status).toBe(400);
  return JSON.stringify(body);
};
const outputsOf = ({ entries }) =>
  entries.filter(({ type }) => type === 'command').map(({ data }) => data.output);
const patchOf = async ({ id }) => (await deployment.http('GET', `/v1/trials/${id}/patch`)).body;
const changedBy = async (done) =>
  [...(await patchOf(done)).matchAll(/^\+\+\+ b\/(.*)/gm)].map(([, path]) => path);

describe('a fork', () => {
  test.concurrent(
    "asks the engine what its parent did, has the parent's files, and trains only its own turns",
    async () => {
      const parent = await parentOf();
      expect(parent.result).toMatchObject({
        reward: 0,
        checkpoints: { turns: [0, 1, 2, 3, 4], exact: [0, 1, 2, 3, 4], end: 'exact', problems: [] },
      });
      const fork = await forkOf(parent, 3, [`cat *.txt; ${HELLO}`]);
      expect(fork.calls[0].prompt).toEqual(parent.calls[3].prompt);
      expect(outputsOf(fork).slice(0, 4)).toEqual([...outputsOf(parent).slice(0, 3), 'b\na\n']);
      expect(fork.result).toMatchObject({
        task: 'hello',
        task_sha256: parent.result.task_sha256,
        reward: 1,
        turns: 5,
        fork_of: { trial: parent.id, turn: 3 },
        weight_versions: { min: '2', max: '2' },
        checkpoints: { turns: [0, 1, 2, 3], end: null, bytes: 0 },
      });
      const { tokens } = fork;
      expect(tokens.prompt_ids).toEqual(parent.tokens.prompt_ids);
      expect(sequenceOf(tokens)).toEqual([...fork.calls[1].prompt, ...fork.calls[1].sampled]);
      expect(tokens.turns).toEqual([3, 4]);
      expect(repliesOf(tokens)).toEqual(fork.calls.map(({ sampled }) => sampled));
      expect(tokens.response_ids.filter((_, at) => tokens.response_mask[at])).toEqual(
        repliesOf(tokens).flat(),
      );
      expect(await changedBy(fork)).toEqual(['b.txt', 'c.txt', 'hello.txt']);
    },
  );

  test.concurrent(
    'continues a cancelled straggler under new weights, with every token and row of experts trained',
    async () => {
      const engine = { experts: { layers: 2, top_k: 4 } };
      const samples = script([HELLO, 'ls']);
      const straggler = await begin(sglang, (_, turn) => (turn < 2 ? samples[turn] : stall()), {
        checkpoints,
        credit,
        engine,
      });
      await eventually('its third call and checkpoint', async () => {
        const { body } = await deployment.http('GET', `/v1/trials/${straggler.id}/checkpoints`);
        return straggler.calls.length === 3 && body.resume_turn === 2;
      });
      await deployment.cancel(straggler.id);
      const { result } = await straggler.finish();
      expect(result).toMatchObject({ status: 'aborted', checkpoints: { exact: [0, 1, 2] } });

      const fork = await forkOf(straggler, 2, ['echo x >x'], {
        fork: { train_prefix: true },
        credit,
        engine,
      });
      expectExact({ tokens: fork.tokens, calls: [...straggler.calls, ...fork.calls] });
      expect(fork.tokens.weight_spans.map(({ version }) => version)).toEqual(['1', '1', '2', '2']);
      const [held, all] = [straggler.calls[1], fork.calls[1]].map(
        (call) => call.prompt.length + call.sampled.length - 1,
      );
      expect([...(await routedExperts(fork.tokens)).values]).toEqual([
        ...routingRows(0, held, 1, engine),
        ...routingRows(held, all, 2, engine),
      ]);
      expect(fork.result).toMatchObject({
        reward: 1,
        weight_versions: { min: '1', max: '2' },
        credit: {
          blocks: [
            { start_step: 0, end_step: 0, paths: ['hello.txt'], delta: 1 },
            { start_step: 2, end_step: 2, paths: ['x'], delta: 0 },
          ],
        },
      });
    },
  );

  test.concurrent.each([{}, { credit }])(
    'has credit for its own edits alone, whatever its parent had: %j',
    async (had) => {
      const fork = await forkOf(await parentOf(PARENT, had), 3, [HELLO], { credit });
      expect(fork.result.credit).toMatchObject({
        status: 'ok',
        blocks: [{ start_step: 3, end_step: 3, paths: ['hello.txt'], delta: 1 }],
      });
      const [start, end] = fork.tokens.turn_spans[0];
      expect(fork.tokens.credit.localized.map(Math.sign)).toEqual(
        fork.tokens.response_ids.map((_, at) => Number(start <= at && at < end)),
      );
    },
  );

  test.concurrent('can be taken of a running trial, be forked itself, and outlive both', async () => {
    const samples = script(PARENT);
    const running = await begin(sglang, (_, turn) => (turn < 2 ? samples[turn] : stall()), {
      checkpoints,
      credit,
    });
    await eventually('its third call', () => running.calls.length === 3);
    const child = await forkOf(running, 2, ['echo child >d.txt', 'ls'], { checkpoints });
    expect((await deployment.http('GET', `/v1/trials/${running.id}/checkpoints`)).body.turns).toEqual([
      0, 1, 2,
    ]);
    await deployment.cancel(running.id);
    await running.finish();
    const foldersOf = (id) =>
      listDir(deployment.trialsDir).filter((name) =>
        existsSync(join(deployment.trialsDir, name, 'users', id)),
      );
    const folders = foldersOf(child.id);
    expect(folders).toHaveLength(2);

    const remove = async ({ id }) => expect((await deployment.cli(['rm', id, '--yes']).exited).code).toBe(0);
    await remove(running);
    const again = await deployment.http(
      'PUT',
      `/v1/trials/${child.id}`,
      deployment.submitted.get(`/v1/trials/${child.id}`),
    );
    expect(again.status).toBe(200);
    const grandchild = await forkOf(child, 3, ['cat *.txt']);
    expect(grandchild.calls[0].prompt).toEqual(child.calls[1].prompt);
    expect(outputsOf(grandchild)[3]).toBe('a\nchild\n');
    await remove(child);
    await remove(grandchild);
    expect(listDir(deployment.trialsDir).filter((name) => folders.includes(name))).toEqual([]);
  });

  test.concurrent("in a group gives the value of that turn's state, on the task as it was then", async () => {
    const dir = deployment.addTask('edited');
    const samples = script(PARENT);
    const sample = ({ body }, index) =>
      samples[index] ?? calling(`${SUBMIT}; ${body.sampling_params.sampling_seed === 7 ? HELLO : ''}`);
    const parent = await trial(sglang, sample, { checkpoints, task: 'edited' });
    rmSync(dir, { recursive: true });
    const fork_of = { trial: parent.id, turn: 2 };
    await deployment.submitGroup('value', {
      task: undefined,
      fork_of,
      n: 4,
      policy: { sampling: { seed: 5 } },
    });
    expect(await deployment.groupResult('value')).toMatchObject({
      rewards: [0, 0, 1, 0],
      value: 0.25,
      fork_of,
    });
  });

  test.concurrent('counts the inherited turns and tokens against its limits', async () => {
    const parent = await parentOf(PARENT, { agent: { max_turns: 4 } });
    const fork = await forkOf(parent, 3, ['true', 'true']);
    expect([fork.result.stop_reason, fork.calls.length]).toEqual(['max_turns', 1]);
    const short = await forkOf(parent, 3, ['true'], {
      agent: { max_turns: 9 },
      limits: { max_seq_len: parent.calls[3].prompt.length + 5 },
    });
    expect([short.result.stop_reason, short.calls[0].maxTokens]).toEqual(['response_length', 5]);
  });

  test.concurrent("goes on in a task's later step, with the verdicts of those before", async () => {
    const step = (name, check) => ({
      [`steps/${name}/instruction.md`]: `Do ${name}.`,
      [`steps/${name}/tests/test.sh`]: `#!/bin/bash\n${check} && r=1 || r=0; echo $r >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"`,
    });
    deployment.addTask('steps', {
      'task.toml': 'steps = [{ name = "a" }, { name = "b" }]',
      ...step('a', 'rm a'),
      ...step('b', '[[ -e b && ! -e a ]]'),
    });
    const parent = await parentOf(['touch a', SUBMIT, 'true'], {
      task: 'steps',
      checkpoints: { every_turns: 5 },
    });
    expect(parent.result).toMatchObject({ reward: 0.5, checkpoints: { turns: [0, 2] } });
    const fork = await forkOf(parent, 2, ['touch b']);
    expect(fork.calls[0].prompt).toEqual(parent.calls[2].prompt);
    expect(fork.result).toMatchObject({
      reward: 1,
      steps: [{ rewards: { reward: 1 } }, { rewards: { reward: 1 } }],
    });
  });

  test.concurrent('is refused where it could not go on as its parent would have', async () => {
    const [parent, plain] = await Promise.all([
      parentOf(['true', 'sleep 60 >/dev/null & echo $! >pid', 'true', 'true', 'kill $(<pid)'], {
        checkpoints: { every_turns: 2 },
        env: { API_KEY: 'hidden' },
      }),
      trial(sglang, []),
    ]);
    expect(parent.result.checkpoints).toMatchObject({
      turns: [0, 2, 4],
      exact: [0],
      end: 'exact',
      problems: [{ turn: 2, why: 'its process sleep was running' }],
    });
    const at = (turn, more = {}) => ({
      fork_of: { trial: parent.id, turn, allow_inexact: true },
      env: {},
      ...more,
    });
    expect(await refusal(at(3))).toContain('no checkpoint at turn 3. These turns have one: 0, 2, 4.');
    expect(await refusal(at(2, { fork_of: { trial: parent.id, turn: 2 } }))).toContain(
      'Set fork_of.allow_inexact',
    );
    expect(await refusal(at(2, { env: undefined }))).toContain("The parent's env held a secret");
    expect(await refusal(at(2, { instruction: 'Other.' }))).toContain('cannot change instruction');
    expect(await refusal(at(2, { task: 'other' }))).toContain('cannot change task');
    expect(await refusal(at(2, { agent: { max_turns: 2 } }))).toContain('leaves the fork none');
    expect(await refusal(at(2, { policy: { base_url: 'http://127.0.0.1:1/v1', model: 'm' } }))).toContain(
      'policy.api',
    );
    expect(await refusal({ fork_of: { trial: plain.id, turn: 0 } })).toContain('no checkpoint at any turn');
    expect(await refusal({ fork_of: { trial: 'nobody', turn: 0 } })).toContain('has no trial');
    expect(await refusal({ task: 'hello', agent: { name: 'external' }, checkpoints })).toContain(
      'external agent',
    );

    writeTokenizer(join(tokenizersDir, 'llama'), 'llama');
    const options = { fork: { allow_inexact: true }, env: {} };
    const other = await forkOf(parent, 2, [], { ...options, policy: { tokenizer: 'llama' } });
    expect([other.result.error?.message, other.calls]).toEqual([
      expect.stringContaining('tokenizer or chat template'),
      [],
    ]);
    expect((await forkOf(parent, 2, [HELLO], options)).result.reward).toBe(1);
  });

  test.concurrent('at turn 0 may have another tokenizer, and at no turn a limit that is spent', async () => {
    const parent = await parentOf();
    writeTokenizer(join(tokenizersDir, 'other'), 'llama');
    const other = await forkOf(parent, 0, [], { policy: { tokenizer: 'other' }, agent: { max_turns: 1 } });
    expect([other.result.status, other.calls.length]).toEqual(['scored', 1]);
    const spent = await forkOf(parent, 3, [], { limits: { response_length: 25 } });
    expect(spent.result).toMatchObject({
      reward: null,
      error: { message: expect.stringContaining('token limits') },
    });
  });

  test.concurrent("fails with no reward if its parent's files have changed in the store", async () => {
    const parent = await parentOf();
    const [folder] = listDir(deployment.trialsDir).filter((name) =>
      existsSync(join(deployment.trialsDir, name, 'users', parent.id)),
    );
    const dir = join(deployment.trialsDir, folder);
    for (const name of listDir(dir).filter((file) => file.endsWith('.tar')))
      writeFileSync(join(dir, name), '');
    expect((await forkOf(parent, 3, [HELLO])).result).toMatchObject({
      reward: null,
      error: { kind: 'sandbox', message: expect.stringContaining('has changed in the store') },
    });
  });
});

describe('a checkpoint that cannot be taken leaves the reward alone', () => {
  test.concurrent('one over the size is made up for once the files have gone', async () => {
    const commands = ['head -c 3000000 /dev/urandom >big; echo a >a', 'rm big', HELLO];
    const parent = await parentOf(commands, { checkpoints: { max_mb: 1 } });
    expect(parent.result).toMatchObject({
      reward: 1,
      checkpoints: { turns: [0, 2, 3], problems: [{ turn: 1, why: expect.stringContaining('max_mb') }] },
    });
    expect(outputsOf(await forkOf(parent, 2, ['ls']))[2]).toBe('a\n');
  });

  test.concurrent('so does a command that meddles with the list of files', async () => {
    const { result } = await parentOf([
      'for list in ../state/lists/*-*; do : >$list; done; echo x >>$list',
      HELLO,
    ]);
    expect(result).toMatchObject({
      reward: 1,
      checkpoints: {
        turns: [0],
        end: null,
        problems: [{ turn: 1, why: expect.stringContaining('has changed or removed') }],
      },
    });
  });
});

test.concurrent('turns that change nothing store no files', async () => {
  const { result } = await parentOf(['ls', 'pwd', 'true']);
  expect(result.checkpoints).toMatchObject({ turns: [0, 1, 2, 3], bytes: 0 });
});
