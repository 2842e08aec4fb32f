/** Today's code opens the files that the release wrote. They are kept in written/, so this needs no git history. */
import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { cpSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { calls } from '../activities/tools/support';
import { Deployment, NOTHING } from '../support/deployment';
import { stall, startPolicy } from '../support/policy';
import { eventually } from '../support/processes';
import { tempDir } from '../support/tasks';
import { download, npyValues, routingOf } from './tokens';

const WRITTEN = join(__dirname, 'written');
const bytes = (path: string) => readFileSync(join(WRITTEN, path));
const json = (path: string) => JSON.parse(bytes(path).toString());
const lines = (path: string) =>
  bytes(path)
    .toString()
    .trimEnd()
    .split('\n')
    .map((line) => JSON.parse(line));

const [SAMPLE] = json('store/named/run.json').samples;
const FINISHED = ['tokens', 'refused', 'group.0', 'group.1', SAMPLE];

/** What the lease of this trial holds. */
function leased(id: string) {
  const dir = `slots/${id}@1`;
  const journal = readdirSync(join(WRITTEN, dir)).find((name) => name.startsWith('journal.'));
  return { dir, entries: lines(`${dir}/${journal}`).slice(1), retries: lines(`${dir}/retries.jsonl`) };
}

const deployment = new Deployment({ sandbox: 'local' });
const get = async (path: string) => (await deployment.http('GET', path)).body;

beforeAll(() => {
  cpSync(join(WRITTEN, 'store'), deployment.trialsDir, { recursive: true });
  cpSync(join(WRITTEN, 'slots'), join(deployment.dataDir, 'slots'), { recursive: true });
  return deployment.start();
});
afterAll(() => deployment.close());

describe('the store', () => {
  test('gives whole results and trajectories, one by one and listed', async () => {
    const { trials } = await get('/v1/trials');
    for (const id of FINISHED) {
      const result = json(`store/${id}/result.json`);
      expect(await deployment.get(id)).toMatchObject(result);
      expect(trials).toContainEqual(
        expect.objectContaining({ id, status: result.status, reward: result.reward }),
      );
      expect(await deployment.trajectory(id)).toMatchObject(json(`store/${id}/trajectory.json`));
    }
    expect(await get('/v1/groups/group')).toMatchObject(json('store/group/group.json'));
  });

  test('gives tokens, routed experts and the patch', async () => {
    const tokens = await get('/v1/trials/tokens/tokens');
    const { prompt_ids, response_ids, response_mask, response_logprobs, turn_spans } =
      json('store/tokens/tokens.json');
    expect(tokens).toMatchObject({ prompt_ids, response_ids, response_mask, response_logprobs, turn_spans });
    expect(tokens.credit.localized).toHaveLength(response_ids.length);
    expect(await download(deployment.url + tokens.routed_experts.url)).toEqual(
      bytes('store/tokens/routed_experts.npy'),
    );
    expect(await get('/v1/trials/tokens/patch')).toBe(bytes('store/tokens/final.patch').toString());
  });

  test.each(['/v1/trials/tokens', '/v1/trials/refused', '/v1/groups/group'])(
    'knows the request of %s again, and tells another from it',
    async (path) => {
      const request = json('requests.json')[path];
      expect((await deployment.http('PUT', path, request)).status).toBe(200);
      expect((await deployment.http('PUT', path, { ...request, priority: 'low' })).status).toBe(409);
    },
  );

  test('has work that can be graded again', async () => {
    const { code, stdout } = await deployment.cli(['regrade', 'tokens', '--json']).exited;
    expect([code, JSON.parse(stdout)]).toMatchObject([0, { regrade_of: 'tokens', reward: 1 }]);
  });

  test('has a run that can be exported, and gone on with under the same settings only', async () => {
    const out = join(tempDir(), 'job');
    expect(await deployment.cli(['export', 'named', '--out', out]).exited).toMatchObject({ code: 0 });
    expect(readdirSync(out)).toContain(SAMPLE);

    const run = (agent: string) =>
      deployment.cli(['run', 'hello', '--agent', agent, '--name', 'named']).exited;
    expect(await run('oracle')).toMatchObject({ code: 2, stderr: expect.stringContaining('other settings') });
    expect(await run('nop')).toMatchObject({ code: 0 });
  });

  test('has a pause that holds its trials', async () => {
    const labels = { run: 'paused' };
    expect(await get('/v1/pause')).toMatchObject({ paused: [labels] });
    const policy = await startPolicy([]);
    await deployment.submit('paused', { policy: policy.spec, labels });
    await deployment.held('paused');
    expect(policy.calls).toEqual([]);
    await deployment.http('POST', '/v1/resume', { labels });
    expect(await deployment.result('paused').finally(policy.close)).toMatchObject({ status: 'scored' });
  });

  test('has a cancel marker that stops its trial until it expires', async () => {
    const marker = bytes('store/cancelled/cancelled').toString();
    const agent = { name: 'oracle' };
    const dated = (id: string, time: number) => {
      cpSync(join(WRITTEN, 'store/cancelled'), join(deployment.trialsDir, id), { recursive: true });
      writeFileSync(
        join(deployment.trialsDir, id, 'cancelled'),
        marker.replace(/[\d-]+T[\d:.]+Z/, new Date(time).toISOString()),
      );
      return deployment.run(id, { agent });
    };
    expect(await dated('just-cancelled', Date.now())).toMatchObject({ status: 'aborted', host: null });
    expect(await dated('long-cancelled', Date.now() - 3_600_000)).toMatchObject({ reward: 1 });
  });
});

describe('a lease', () => {
  test.each(['routing', 'sampling', 'verifying'])(
    'of "%s", whose workflow is gone, is archived whole',
    async (id) => {
      const { dir, entries, retries } = leased(id);
      const result = await eventually('the reaper', async () => {
        const { status, body } = await deployment.http('GET', `/v1/trials/${id}`);
        return status === 200 && body;
      });
      expect(result).toMatchObject({ ...json(`${dir}/lease.json`).trial, status: 'aborted' });
      expect(await deployment.trajectory(id)).toMatchObject({ entries, retries });
      expect(await deployment.leftovers(id)).toEqual(NOTHING);
    },
  );

  test('gives up its chunks of routed experts', async () => {
    await eventually(
      'the reaper',
      async () => (await deployment.http('GET', '/v1/trials/routing')).status === 200,
    );
    const { prompt_ids, response_ids, routed_experts } = await get('/v1/trials/routing/tokens');
    expect(npyValues(await download(deployment.url + routed_experts.url))).toEqual(
      routingOf(prompt_ids.length + response_ids.length),
    );
  });

  // A lease belongs to one run of a workflow, so the release's records are laid into the leases of live trials.
  test('is resumed from its journal, tools, outcomes and retries', async () => {
    let isResumed = false;
    const policy = await startPolicy(() => (isResumed ? calls(['bash', { command: 'true' }]) : stall()));
    const names = ['sampling', 'verifying'];
    for (const name of names)
      await deployment.submit(`resumed-${name}`, {
        // Other tools than the release chose, which must not be offered.
        agent: { name: 'tool', max_turns: 2 },
        tool_selection: ['view_file'],
        policy: { ...policy.spec, model: name },
      });
    await eventually('both to sample', () => policy.calls.length === 2);
    await deployment.worker.stop('SIGKILL');
    const slots = join(deployment.dataDir, 'slots');
    for (const name of names) {
      const slot = readdirSync(slots).find((held) => held.startsWith(`resumed-${name}@`));
      const filter = (path: string) => !/^(lease\.json|claim-)/.test(basename(path));
      cpSync(join(WRITTEN, leased(name).dir), join(slots, slot), { recursive: true, filter });
    }
    isResumed = true;
    await deployment.startWorker();

    for (const name of names) {
      const { entries, retries } = leased(name);
      const result = await deployment.result(`resumed-${name}`);
      const stop_reason = name === 'verifying' ? 'submitted' : 'max_turns';
      expect(result).toMatchObject({ status: 'scored', stop_reason, turns: 2 });
      expect(result.retries).toContainEqual(retries[0]);
      expect((await deployment.trajectory(result.id)).entries.slice(0, entries.length)).toMatchObject(
        entries,
      );
    }
    policy.close();
    expect(policy.calls.slice(2)).toMatchObject([
      { turn: 1, body: { model: 'sampling', tools: [{ function: { name: 'bash' } }] } },
    ]);
  });
});
