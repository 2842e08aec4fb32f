/** Output and files without end. Every writer here stops by itself. */
import { describe, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { NOTHING } from '../../support/deployment';
import { startPolicy } from '../../support/policy';
import { eventually } from '../../support/processes';
import { needsSandbox } from '../../support/skip';
import { prebuilt } from '../../support/stage';
import { HELLO, useDeployment, verifier } from '../../support/trials';

const MIB = 2 ** 20;
const RUNS_CODE = '[[ ! -e code.sh ]] || bash code.sh';
const REPORTS = '[[ -e hello.txt ]] && echo 1 >$logs/reward.txt || echo 0 >$logs/reward.txt';
const code = (source: string) => `${HELLO}; cat >code.sh <<'CODE'\n${source}\nCODE`;
/** Takes the space without the cost of writing it. */
const hog = (mb: number) => `fallocate -l ${mb}M /tmp/hog`;
const UNNAMED = (mb: number) =>
  `python3 -c 'import os, tempfile, time; f = tempfile.TemporaryFile(dir="/tmp"); os.posix_fallocate(f.fileno(), 0, ${mb * MIB}); time.sleep(90)'`;

/** It grades by its own log, and says how large that was. */
const READS_ITS_LOG = `echo first; ${RUNS_CODE}; echo PASSED; log=$logs/test-stdout.txt
  size=$(wc -c <$log); passed=$(grep -cxE 'first|PASSED' $log)
  echo "{\\"reward\\": $((passed == 2)), \\"size\\": $size}" >$logs/reward.json`;
/** 200 MB, in bursts, from a process group of its own. */
const PRINTS = 'for n in {1..10}; do timeout 60 yes 123456789 | head -c 20000000; sleep 0.2; done';

function keepsLogsShort({ trial, deployment }: ReturnType<typeof useDeployment>, task) {
  const logOf = (id) => readFileSync(join(deployment.trialsDir, id, 'verifier/test-stdout.txt'), 'utf8');

  test.concurrent('a flooded log keeps its head and tail, for the verifier and in the store', async () => {
    const { id, result } = await trial([code(PRINTS)], { files: task(READS_ITS_LOG) });
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
    expect(result.rewards.size).toBeLessThan(100 * MIB);
    const [, head, dropped, tail] = /^(first\n.*)\n\[(\d+) bytes of output dropped\]\n(.*PASSED\n)$/s.exec(
      logOf(id),
    );
    // Where processes can be stopped for the cut, no byte goes uncounted.
    if (process.platform === 'linux') expect(head.length + Number(dropped) + tail.length).toBe(200_000_013);
  });

  test.concurrent('a long log that is no flood is whole for the verifier', async () => {
    const prints = 'yes 123456789 | head -c 20000000; sleep 0.3';
    const { result } = await trial([code(prints)], { files: task(READS_ITS_LOG) });
    expect(result.rewards).toEqual({ reward: 1, size: 20_000_013 });
  });
}

describe('on local', () => keepsLogsShort(useDeployment({ sandbox: 'local' }), verifier));

for (const sandbox of ['docker', 'bubblewrap'])
  needsSandbox(sandbox).describe(`on ${sandbox}`, () => {
    const env = { TRIALFLOW_IMAGES_DIR: process.env.TRIALFLOW_IMAGES_DIR };
    const rig = useDeployment({ sandbox, env, flags: ['--max-concurrent', '8'] });
    const { trial, deployment } = rig;
    const task = (tests: string, files = {}) => prebuilt('storage_mb = 16', { ...verifier(tests), ...files });
    const CHARGED = {
      status: 'scored',
      reward: 0,
      stop_reason: 'sandbox_broken',
      stop_detail: expect.stringContaining('storage limit of 16 MB'),
      evidence: expect.stringContaining('its own limit on storage'),
    };

    test.concurrent("a file without a name counts against the agent's storage", async () => {
      const { result } = await trial([UNNAMED(40)], { files: task(REPORTS) });
      expect(result).toMatchObject(CHARGED);
    });

    test.concurrent('work that fills the disk under the verifier scores 0', async () => {
      const files = task(`${RUNS_CODE}; ${REPORTS}`);
      const { id, result } = await trial([code(`${hog(600)}; sleep 90`)], { files });
      expect(result).toMatchObject(CHARGED);
      expect(await deployment.leftovers(id)).toEqual(NOTHING);
    });

    if (sandbox !== 'docker') return;
    keepsLogsShort(rig, task);

    test.concurrent("a verifier may use more than the task's storage", async () => {
      const { result } = await trial([HELLO], { files: task(`${hog(200)}; sleep 3; ${REPORTS}`) });
      expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
    });

    test.concurrent("a verifier that fills the disk by itself is not the policy's doing", async () => {
      const { result } = await trial([HELLO], { files: task(`${hog(600)}; sleep 90`) });
      expect(result).toMatchObject({
        reward: null,
        error: { kind: 'verifier', message: expect.stringContaining('storage limit of 16 MB') },
      });
    });

    test.concurrent('what fills the disk while a canary runs is removed before the canary ends', async () => {
      const files = task(`[[ ! -e code.sh ]] || . code.sh; ${REPORTS}`, {
        'solution/solve.sh': `#!/bin/bash\nuntil [[ -e /tmp/go ]]; do sleep 0.1; done; ${HELLO}\n`,
      });
      const policy = await startPolicy([
        code('(until [[ -e /tmp/go ]]; do sleep 0.1; done; ' + hog(600) + ') & exit'),
      ]);
      deployment.addTask('idle', files);
      await deployment.submit('idle', { task: 'idle', policy: policy.spec });
      const containers = (count: number) =>
        eventually(`${count} containers`, async () => {
          const found = await deployment.containers('idle');
          return found.length === count && found.every(({ State }) => State === 'running') && found;
        });
      const go = async ({ Id }) => {
        const exec = await new Docker()
          .getContainer(Id)
          .exec({ Cmd: ['touch', '/tmp/go'], AttachStdout: true });
        await text(await exec.start({}));
      };
      const both = await containers(2).finally(policy.close);
      await go(both.find(({ Names }) => !Names[0].includes('canary')));
      const [canary] = await containers(1);
      await go(canary);
      expect(await deployment.result('idle')).toMatchObject(CHARGED);
    });

    test.concurrent('what fills the disk while the work is exported scores 0', async () => {
      // The export bounds the size of each file.
      const git = 'for n in {1..9}; do fallocate -l 240M /tmp/hog$n; done; sleep 90';
      const leaves = `${HELLO}; echo '${git}' >/usr/local/bin/git; chmod +x /usr/local/bin/git`;
      const { result } = await trial([leaves], { files: task(REPORTS), verify: 'fresh' });
      expect(result).toMatchObject(CHARGED);
    });
  });
