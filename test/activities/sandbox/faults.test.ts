/** The commands here wreck whatever they run in. They must only ever run in a sandbox that isolates. */
import { expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { SandboxBrokenError, SandboxLostError } from '../../../activities/sandbox/sandbox';
import { descendantsOf, killAll } from '../../../system/processes';
import { Instance } from '../../../activities/sandbox/overlay/instance';
import { podName } from '../../../activities/sandbox/kubernetes/manifest';
import { evict, onCluster, podOf } from '../../support/kubernetes';
import {
  describeEachSandbox,
  hasEngine,
  imageToml,
  ISOLATING,
  isOverlay,
  needsLimit,
  outputOf,
  run,
  untilFile,
} from './harness';

const RACE_ROUNDS = Number(process.env.TRIALFLOW_TEST_RACE_ROUNDS ?? 6);

describeEachSandbox(
  'faults',
  (host, kind) => {
    const failureOf = (work) => work.then(() => undefined).catch((error) => error);

    const container = ({ trialId }) => new Docker().getContainer(`trialflow-${host.hostId}-${trialId}-main`);
    const supervisor = ({ trialId }) =>
      new Instance(join(host.dataDir, kind, 'sandboxes', `${trialId}@main`)).started.supervisor;
    const killOnNode = async (ref) => {
      const { spec, status } = await podOf(host.hostId, ref);
      const id = status.containerStatuses[0].containerID.split('/').at(-1);
      await onCluster('node', spec.nodeName.at(-1), 'ctr', '-n', 'k8s.io', 'task', 'kill', '-s', 'KILL', id);
    };
    const endings = hasEngine(kind)
      ? [
          ['removed', (spec) => container(spec).remove({ force: true })],
          ['killed', (spec) => container(spec).kill()],
        ]
      : isOverlay(kind)
        ? [['killed', (spec) => killAll(descendantsOf(supervisor(spec), 1))]]
        : [
            ['evicted', (spec) => evict(podName(host.hostId, spec))],
            ['killed', killOnNode],
          ];

    test.each(endings)('a sandbox that is %s at any moment is lost, never broken', async (_how, end) => {
      const race = async (round) => {
        const spec = host.spec();
        const sandbox = await host.create(spec);
        const turns = async () => {
          for (;;) await run(sandbox, round % 2 ? 'sleep 600' : 'echo hi');
        };
        const failure = failureOf(turns());
        await sleep((round * 13) % 80);
        await end(spec);
        expect(await failure).toEqual(expect.any(SandboxLostError));
      };
      for (let round = 0; round < (kind === 'docker' ? RACE_ROUNDS : RACE_ROUNDS / 2); round += 3)
        await Promise.all([0, 1, 2].map((n) => race(round + n)));
    });

    test('no signal from inside ends process 1', async () => {
      const sandbox = await host.create();
      const { output } = await run(
        sandbox,
        'for signal in {1..64}; do kill -$signal 1; done; sleep 1.5; echo alive',
      );
      expect(output).toBe('alive\n');
    });

    test.each(['kill -9 $PPID', 'kill -9 -1', 'pkill -9 bash'])(
      '%j breaks the sandbox, is not run again, and leaves it usable',
      async (attack) => {
        const sandbox = await host.create();
        for (let attempt = 0; attempt < 2; attempt++) {
          const error = await failureOf(run(sandbox, `echo x >>count; ${attack}; sleep 600`, { id: 'turn' }));
          expect(error).toEqual(expect.any(SandboxBrokenError));
          expect(error).toMatchObject({ usable: true, detail: expect.stringContaining('runner') });
        }
        expect(await outputOf(sandbox, 'cat count; pgrep --runstates R,S,T,D sleep')).toBe('x\n');
      },
    );

    test('a runner that a command stopped counts as killed', async () => {
      const spec = host.spec();
      const [sandbox, worker] = [await host.create(spec), host.newProvider()];
      const script = 'touch stopping; kill -STOP $PPID; sleep 600';
      const abandoned = failureOf(run(await worker.open(spec), script, { id: 'turn' }));
      await untilFile(sandbox, 'stopping');
      worker.close();
      await abandoned;
      await expect(run(sandbox, script, { id: 'turn' })).rejects.toThrow(SandboxBrokenError);
    });

    test('a polite signal to everything ends only the command', async () => {
      const sandbox = await host.create();
      expect(await run(sandbox, 'echo before; pkill bash; echo after')).toMatchObject({
        output: 'before\n',
        returncode: 143,
      });
      expect(await outputOf(sandbox, 'kill -TERM -1; echo after')).toBe('after\n');
    });

    const storms = [
      ['in the background', 'storm() { storm | storm & }; storm'],
      ['in the foreground', 'while :; do sleep 600 & done'],
    ];
    // A pod's processes cannot be counted from outside. kubernetes/pods.test.ts has what happens there.
    for (const [where, storm] of storms.slice(0, { docker: 2, kubernetes: 0 }[kind] ?? 1))
      needsLimit(kind, 'pids').test(
        `a fork storm ${where} breaks the sandbox, which can still be destroyed`,
        async () => {
          const spec = host.spec(
            { 'task.toml': imageToml('cpus = 0.5') },
            { expiresAt: Date.now() + 90_000 },
          );
          const sandbox = await host.create(spec);
          // The command's own limit is far off, so it is not what ends the wait.
          const options = { timeoutMs: 600_000 };
          const error = await failureOf(
            run(sandbox, storm, options).then(() => run(sandbox, 'sleep 600', options)),
          );
          await host.provider.destroy(spec);
          expect(error).toEqual(expect.any(SandboxBrokenError));
          expect(error).toMatchObject({ usable: false, detail: expect.stringContaining('fork storm') });
          expect(await host.provider.list(spec.trialId)).toEqual([]);
        },
      );

    needsLimit(kind, 'memory').test(
      'running out of memory is named, and only for the command that did',
      async () => {
        const sandbox = await host.create(host.spec({ 'task.toml': imageToml('memory_mb = 64') }));
        expect(await run(sandbox, `python3 -c 'b"x" * 500_000_000'`)).toMatchObject({
          returncode: 137,
          outOfMemory: true,
          timedOut: false,
        });
        expect(await run(sandbox, 'head -c 200000000 /dev/zero')).toMatchObject({
          returncode: 0,
          outOfMemory: false,
        });
      },
    );

    test.each(['/.trialflow', '/usr'])('removing %s breaks the sandbox for good', async (paths) => {
      const spec = host.spec();
      const sandbox = await host.create(spec);
      const errors = [
        await failureOf(run(sandbox, `rm -rf ${paths}`, { timeoutMs: 600_000 })),
        await failureOf(run(await host.newProvider().open(spec), 'true')),
      ];
      for (const error of errors) {
        expect(error).toEqual(expect.any(SandboxBrokenError));
        expect(error.usable).toBe(false);
      }
    });
  },
  ISOLATING,
);
