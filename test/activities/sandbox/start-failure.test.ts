import { afterEach, expect, jest, test } from '@jest/globals';
import Docker from 'dockerode';
import { RunnerSandbox } from '../../../activities/sandbox/runner-sandbox';
import { SandboxBrokenError, SandboxLostError } from '../../../activities/sandbox/sandbox';
import { BASE_IMAGE } from '../../support/base-image';
import { describeEachSandbox, hasEngine, unique } from './harness';

describeEachSandbox(
  'a sandbox that breaks as it is made',
  (host, kind) => {
    afterEach(() => void jest.restoreAllMocks());
    const files = {
      'task.toml': '',
      'environment/Dockerfile': `FROM ${BASE_IMAGE}\nENTRYPOINT ["env"]\n`,
    };
    const breaking = (detail, troubles) => {
      jest.spyOn(RunnerSandbox.prototype, 'run').mockRejectedValue(new SandboxBrokenError(detail, true));
      jest.spyOn(RunnerSandbox.prototype, 'hostTroubles').mockReturnValue(troubles);
    };

    test.each([
      ['task', 'a record is garbled', []],
      ['sandbox', 'a command ran short of disk or memory', ["the host's disk was full"]],
      ['sandbox', 'no runner works in it (pipe2: too many open files)', []],
    ])('is a %s error after "%s" and %j', async (blamed, detail, troubles) => {
      await host.create(host.spec(files));
      breaking(detail, troubles);
      await expect(host.create(host.spec(files))).rejects.toMatchObject({
        kind: blamed,
        message: expect.stringContaining(troubles[0] ?? detail),
      });
    });

    if (!hasEngine(kind)) {
      test("is built again if the host failed a Dockerfile's step", async () => {
        breaking('a command ran short of disk or memory', ["the host's disk was full"]);
        const spec = host.spec({
          ...files,
          'environment/Dockerfile': `FROM ${BASE_IMAGE}\nRUN : ${unique()}`,
        });
        const error = await host.create(spec).catch((thrown) => thrown);
        expect([error.kind, error.message]).toEqual([
          undefined,
          expect.stringMatching(/line 2.*disk was full/),
        ]);
      });
      return;
    }

    /** Has `end` happen to the container between its start and its opening. */
    const endingFirst = (spec, end) => {
      const open = host.provider.open.bind(host.provider);
      jest.spyOn(host.provider, 'open').mockImplementationOnce(async () => {
        await end(new Docker().getContainer(`trialflow-${host.hostId}-${spec.trialId}-main`));
        return open(spec);
      });
      return host.create(spec);
    };

    test('is lost if it was removed from outside, though it has an ENTRYPOINT', async () => {
      const ended = endingFirst(host.spec(files), (container) => container.remove({ force: true }));
      await expect(ended).rejects.toThrow(SandboxLostError);
    });

    test("is the task's fault if its ENTRYPOINT exits", async () => {
      const spec = host.spec({ ...files, 'environment/Dockerfile': `FROM ${BASE_IMAGE}\nENTRYPOINT exit 3` });
      const ended = endingFirst(spec, (container) =>
        container.wait({ condition: 'removed' }).catch(() => undefined),
      );
      await expect(ended).rejects.toMatchObject({
        kind: 'task',
        message: expect.stringMatching(/exited with 3.*An ENTRYPOINT must stay up/),
      });
    });
  },
  ['docker', 'bubblewrap'],
);
