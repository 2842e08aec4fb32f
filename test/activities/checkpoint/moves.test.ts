import { expect, test } from '@jest/globals';
import { NOTHING } from '../../support/deployment';
import { stall, SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { needsSandbox } from '../../support/skip';
import { CREDIT, FIX, prebuilt, SCRIPT, type Point, type Stage } from '../../support/stage';
import { useStages } from '../../support/stages';

const start = useStages();
const checkpoints = { every_turns: 1 };

const stored = (stage: Stage, id: string, turn: number) =>
  eventually(`the checkpoint of ${id} at turn ${turn}`, async () =>
    (await stage.http('GET', `/v1/trials/${id}/checkpoints`)).body.turns.includes(turn),
  );

/** Lets a trial that has moved past the place where it parks. */
async function goOn(stage: Stage, id: string, hostId: string) {
  await eventually(
    `${id} to leave ${hostId}`,
    async () => ![null, hostId].includes((await stage.get(id)).host),
  );
  await eventually(`${id} to end`, async () => {
    for (const { Id, Labels } of await stage.containers(id))
      if (Labels['trialflow.host'] !== hostId)
        await stage.inContainer(Id, 'touch /tmp/go').catch(() => undefined);
    return (await stage.http('GET', `/v1/trials/${id}?wait=1`)).body.status !== 'running';
  });
}

needsSandbox('docker').describe('a trial with checkpoints', () => {
  test.concurrent(
    'outlives a lost host at any step, and the host cleans up when it returns',
    async () => {
      const stage = await start('--host-grace', '6', '--max-concurrent', '8');
      const [lost, from_host] = [stage.worker, stage.hostId];
      const points: Point[] = ['create-reply', 'sampling', 'command', 'verify', 'counterfactual', 'cleanup'];
      const request = { checkpoints, credit: CREDIT };
      const [releases] = await Promise.all([
        Promise.all(points.map((point) => stage.park(point, point, { request }))),
        stage.park('plain', 'command'),
      ]);
      await Promise.all([stored(stage, 'sampling', 2), stored(stage, 'command', 1)]);
      const other = stage.addHost();
      await stage.startWorker({ host: other });
      lost.child.kill('SIGSTOP');
      releases[1]();
      await Promise.all(['command', 'verify', 'counterfactual'].map((id) => goOn(stage, id, from_host)));

      const resumed = [
        [0, 0],
        [2, 0],
        [1, 1],
        [null, 0],
        [null, 0],
        [null, 0],
      ];
      for (const [at, id] of points.entries()) {
        const [turn, dropped_turns] = resumed[at];
        expect(await stage.result(id)).toMatchObject({
          id,
          reward: 1,
          turns: 4,
          host: other.hostId,
          moves: [{ cause: 'host_lost', from_host, turn, dropped_turns: expect.any(Number) }],
          credit: { status: 'ok', blocks: [{ start_step: 2, delta: 1 }] },
          checkpoints: { exact: [0, 1, 2, 3], end: 'exact' },
        });
        expect((await stage.result(id)).moves[0].dropped_turns).toBeLessThanOrEqual(dropped_turns);
        // Each command's effect is there once.
        expect((await stage.messages(id))[7].content).toContain('first\nsecond\n');
        expect((await stage.messages(id))[7].content).not.toContain('second\nsecond');
      }
      expect(points.map((id) => stage.turnsAsked(id).join(''))).toEqual([
        '0123',
        '01223',
        '01123',
        '0123',
        '0123',
        '0123',
      ]);
      expect(await stage.result('plain')).toMatchObject({ reward: null, error: { kind: 'host_lost' } });

      const before = await Promise.all(points.map((id) => stage.trajectory(id)));
      const calls = stage.policy.calls.length;
      // As when its retention has ended.
      const forgotten = { namespace: 'default', workflowExecution: { workflowId: 'command' } };
      await stage.temporal.workflowService.deleteWorkflowExecution(forgotten);
      await eventually('Temporal to forget it', () =>
        stage.pendingActivity('command').then(
          () => false,
          () => true,
        ),
      );
      for (const at of [0, 5]) releases[at]();
      lost.child.kill('SIGCONT');
      await stage.cleared();
      expect(await Promise.all(points.map((id) => stage.trajectory(id)))).toEqual(before);
      expect((await stage.http('GET', '/v1/trials/sampling/checkpoints')).body.turns).toEqual([0, 1, 2, 3]);
      // It may begin one call before it hears that the trial has gone.
      expect(stage.policy.calls.length).toBeLessThanOrEqual(calls + 1);
    },
    240_000,
  );

  test.concurrent(
    'outlives a sandbox that is removed, within bounds, and never gets a second try',
    async () => {
      const stage = await start('--max-concurrent', '8');
      const DAEMON = 'sleep 600 >/dev/null 2>&1 &';
      /** Removes its container as each of these calls is being sampled. */
      const removedAt = (id: string, calls: number[], script: string[], request = {}) =>
        stage.play(id, {
          request: { checkpoints, ...request },
          script: async ({ turn }) => {
            if (!calls.includes(stage.calls(id).length - 1)) return script[turn] ?? SUBMIT;
            await stored(stage, id, turn);
            await stage.removeContainer(id);
            return stall();
          },
        });
      const whileVerifying = async (id: string, script: string[]) => {
        await stage.park(id, 'verify', { script, request: { checkpoints } });
        await stage.removeContainer(id);
        return stage.result(id);
      };
      const [twice, bounded, inexact, tooMany, ended, broken] = await Promise.all([
        removedAt('twice', [1, 3], SCRIPT),
        removedAt('bounded', [1, 2], SCRIPT, { checkpoints: { max_moves: 1 } }),
        removedAt('inexact', [3], [FIX, DAEMON, 'true']),
        removedAt('too-many', [3], [FIX, DAEMON, 'true'], { checkpoints: { max_dropped_turns: 1 } }),
        whileVerifying('ended', [FIX, DAEMON]),
        stage.play('broken', { script: ['rm -rf /.trialflow'], request: { checkpoints } }),
      ]);
      const lost = { cause: 'sandbox_lost', from_host: stage.hostId };
      expect(twice).toMatchObject({
        reward: 1,
        moves: [
          { ...lost, turn: 1, dropped_turns: 0 },
          { ...lost, turn: 2 },
        ],
      });
      expect(inexact).toMatchObject({ reward: 1, moves: [{ turn: 1, dropped_turns: 2 }] });
      expect(stage.turnsAsked('inexact')).toEqual([0, 1, 2, 3, 1, 2, 3]);
      const refused = (why: string) => ({
        reward: null,
        error: { kind: 'sandbox', message: expect.stringContaining(why) },
      });
      expect(bounded).toMatchObject({ ...refused('max_moves is 1'), turns: 1, moves: [lost] });
      expect(tooMany).toMatchObject(refused('would drop 2 turns'));
      expect(ended).toMatchObject(
        refused("its agent's end has no exact checkpoint (its process sleep was running)"),
      );
      expect(broken).toMatchObject({ reward: 0, stop_reason: 'sandbox_broken' });
      expect([broken.moves, stage.turnsAsked('broken')]).toEqual([undefined, [0]]);
      expect(await stage.leftovers()).toEqual(NOTHING);

      // The lists of files take more room than is left, so they go.
      const script = ['head -c 7700000 /dev/zero >/var/big', 'sleep 5', FIX];
      expect(
        await stage.play('full', { script, files: prebuilt('storage_mb = 8'), request: { checkpoints } }),
      ).toMatchObject({
        reward: 1,
        checkpoints: {
          end: null,
          problems: expect.arrayContaining([
            { turn: expect.any(Number), why: expect.stringContaining('within its storage') },
          ]),
        },
      });
    },
    240_000,
  );

  test.concurrent("is restored on what its own set-up wrote, under the new sandbox's services", async () => {
    const stage = await start();
    const setUp = `mkdir -p in /var/lib/seeds /tests; echo $RANDOM$RANDOM | tee $(mktemp in/XXXXXX) /var/lib/seeds/a >/tests/seed
      rm setup.sh; git init -q; git add -A; git -c user.name=a -c user.email=a commit -qm $RANDOM
      mkfifo /opt/pipe; cat 0<>/opt/pipe >>/opt/log 2>&1 3<>/opt/database & echo $! >/opt/service.pid`;
    const files = {
      'task.toml': `steps = [{ name = "a" }]\n${prebuilt()['task.toml']}`,
      'steps/a/instruction.md': 'A.',
      'steps/a/workdir/setup.sh': setUp,
      'tests/test.sh': `cmp /tests/seed answer && cmp answer /var/lib/seeds/a && [[ $(cat in/*) == $(<answer) && $(</opt/log) == $'1\\n2' ]] &&
        git fsck && (($(git rev-list --count HEAD) == 2)) && grep -q cat /proc/$(</opt/service.pid)/comm; echo $(($? == 0)) >/logs/verifier/reward.txt`,
    };
    const script = [
      'cp in/* answer; git add -A; git -c user.name=a -c user.email=a commit -qm b; echo 1 >/opt/pipe; sleep 0.5',
      'echo 2 >/opt/pipe; echo row >>/opt/database; sleep 1 >/dev/null &',
      'sleep 1.5',
    ];
    const parent = await stage.play('seeded', {
      files,
      script,
      request: { checkpoints, guards: { prune_git_future: true } },
    });
    expect(parent).toMatchObject({ reward: 1, checkpoints: { turns: [0, 1, 2, 3], exact: [0, 1] } });
    const forks = [0, 1].map((turn) =>
      stage.run(`seeded-${turn}`, { task: 'seeded', fork_of: { trial: 'seeded', turn } }),
    );
    expect(await Promise.all(forks)).toMatchObject([0, 1].map(() => ({ reward: 1, retries: [] })));

    // With no other host, this one waits in the queue.
    await stage.park('waiting', 'sampling', { request: { checkpoints } });
    await stage.cli(['drain', '--move']).exited;
    await eventually('it to queue', async () => (await stage.get('waiting')).status === 'queued');
    await stage.cancel('waiting');
    expect(await stage.result('waiting')).toMatchObject({
      status: 'aborted',
      turns: 2,
      checkpoints: { resume_turn: 2 },
    });
    expect(await stage.messages('waiting')).toEqual(stage.calls('waiting')[2].body.messages);
  });

  test.concurrent(
    'leaves a host that is drained with --move, and loses no turn that has ended',
    async () => {
      const stage = await start();
      const [release] = await Promise.all([
        stage.park('sampling', 'sampling', { request: { checkpoints: { every_turns: 10, max_moves: 0 } } }),
        stage.park('verify', 'verify', { request: { checkpoints } }),
      ]);
      await stage.startWorker({ host: stage.addHost() });
      expect((await stage.cli(['drain', '--move']).exited).stdout).toContain('It is drained');
      release();
      await goOn(stage, 'verify', stage.hostId);
      const moved = (turn) => ({ reward: 1, moves: [{ cause: 'drained', turn, dropped_turns: 0 }] });
      expect(await stage.result('sampling')).toMatchObject(moved(2));
      expect(await stage.result('verify')).toMatchObject(moved(null));
      expect(stage.turnsAsked('sampling')).toEqual([0, 1, 2, 2, 3]);
      expect(await stage.leftovers()).toEqual(NOTHING);
    },
    240_000,
  );

  test.concurrent(
    'leaves a drained host at its next turn, although sampling is quicker than a capture',
    async () => {
      const stage = await start();
      let isDrained = false;
      await stage.begin('quick', {
        script: ({ turn }) => (turn === 0 ? FIX : isDrained ? SUBMIT : 'true'),
        request: { checkpoints, agent: { max_turns: 10_000 } },
      });
      await stored(stage, 'quick', 1);
      await stage.startWorker({ host: stage.addHost() });
      const drain = stage.cli(['drain', '--move']);
      await eventually('the drain to begin', () => drain.output.stdout.includes('takes no more'));
      const calls = stage.calls('quick').length;
      await drain.exited;
      isDrained = true;
      const { reward, moves } = await stage.result('quick');
      expect([reward, moves]).toMatchObject([1, [{ cause: 'drained' }]]);
      expect(moves[0].turn).toBeLessThanOrEqual(calls + 1);
    },
    240_000,
  );
});
