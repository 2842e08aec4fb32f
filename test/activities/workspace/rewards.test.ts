/** Snapshots and patches are trialflow's own bookkeeping, and must never change a reward. */
import { expect, test } from '@jest/globals';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { SUBMIT } from '../../support/policy';
import { HELLO, useDeployment, verifier } from '../../support/trials';

const GIT = 'git -c user.name=t -c user.email=t@example.com -c init.defaultBranch=main';
const COMMIT = `${GIT} init -q && git add -A && ${GIT} commit -q --allow-empty -m start`;
const FRESH = { verify: 'fresh' };
const CREDIT = { credit: { utility: 'reward' } };
const DROP = { ...FRESH, guards: { drop_test_changes: true } };

const image = (setUp: string, more = '') => ({
  'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /app\nRUN ${setUp}\n${more}\n`,
});
const passesIf = (check: string) => verifier(`(set -e; ${check}); echo $(($? == 0)) >$logs/reward.txt`);

const SET_UP =
  `printf 'build/\\n*.log\\n' >.gitignore; mkdir src build full; echo old | tee src/a src/b full/f build/out build/stale
  mkdir build/lib; (cd build/lib; echo old >f; ${COMMIT}); ${COMMIT}`.replaceAll('\n  ', '; ');
const REPOSITORY = image(SET_UP);

/** A number that depends on every name, type, mode, owner, link and byte. */
const FINGERPRINT = `{ find . -name .git -prune -o -type d -printf '%p %m %U\\n' -o -printf '%p %y %m %U %n %l\\n' | sort
  find . -name .git -prune -o -type f -exec cksum {} + | sort; } | cksum | cut -d ' ' -f 1`;

describeDocker('the reward', () => {
  const { trial, deployment } = useDeployment({});
  const regrade = (id, request = {}) =>
    deployment.run(`${id}-again`, { task: id, agent: { name: 'nop' }, regrade_of: id, ...request });
  const stored = (id, file) => join(deployment.trialsDir, id, file);

  test.concurrent('is 1 after a file was rewritten under every snapshot', async () => {
    const churn =
      '(while :; do head -c 4000000 /dev/urandom >big; head -c 500000 big >small; done) & echo $! >/tmp/job';
    const { result } = await trial(
      [churn, ...Array(17).fill('true'), `kill $(cat /tmp/job); sleep 0.5; rm big small; ${HELLO}`],
      { ...FRESH, ...CREDIT },
    );
    expect(result.credit.why).toBeUndefined();
    expect(result.reward).toBe(1);
  });

  test.concurrent('is 1 while files still change and vanish under the final patch', async () => {
    const churn = `(while :; do head -c 900000 /dev/zero >big; mkdir -p d/e; touch d/e/{1..20}; rm -r d; done) &`;
    expect((await trial([`${HELLO}; ${churn}`], FRESH)).result.reward).toBe(1);
  });

  test.concurrent.each([
    ['are locked', 'touch /.trialflow/{git,turns}/index.lock .git/index.lock'],
    ['are destroyed', 'rm -r /.trialflow/turns/objects'],
  ])("is 1 when the turns' snapshots %s", async (_what, command) => {
    const { result } = await trial([HELLO, 'true', command], { files: REPOSITORY, ...FRESH, ...CREDIT });
    expect(result.reward).toBe(1);
  });

  const givenUp = (folder) => `until [[ -f /.trialflow/${folder} ]]; do sleep 0.1; done; sleep 1`;

  test.concurrent('is 1 when only snapshots take the sandbox past its storage', async () => {
    const files = {
      ...image('head -c 30000000 /dev/urandom >data'),
      'task.toml': 'environment.storage_mb = 20',
    };
    const write = 'head -c 9000000 /dev/urandom >scratch';
    const { result } = await trial([write, write, write, givenUp('turns'), HELLO], { files, ...CREDIT });
    expect(result).toMatchObject({
      reward: 1,
      stop_reason: 'submitted',
      credit: { why: expect.stringContaining('within its storage') },
    });
  });

  // Removing a file frees nothing while it is open. Each stand-in keeps one of ours open until after it is removed.
  const holding = (file) =>
    `head -c 9000000 /dev/zero >&3; until [[ ! -e ${file} ]]; do sleep 0.1; done; sleep 2`;
  test.concurrent.each([
    ['snapshot', 'git', '*" add "*', 'turns', CREDIT],
    ['checkpoint', 'sort', '*', 'lists', { checkpoints: { every_turns: 1 } }],
  ])(
    'is 1 when a %s that is under way takes it past its storage',
    async (_what, tool, call, folder, request) => {
      const file = `/.trialflow/${folder}/held`;
      const standIn = `#!/bin/bash
      if [[ " $* " == ${call} ]] && rm /tmp/once 2>/dev/null; then exec 3>${file}; ${holding(file)}; fi
      exec /usr/bin/${tool} "$@"`;
      const files = {
        ...image('true', `COPY stand-in /usr/local/bin/${tool}\nRUN chmod +x /usr/local/bin/${tool}`),
        'environment/stand-in': standIn,
        'task.toml': 'environment.storage_mb = 8',
      };
      const { result } = await trial(['touch /tmp/once', givenUp(folder), HELLO], { files, ...request });
      expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
      expect(JSON.stringify(result)).toContain('within its storage');
    },
  );

  const megabytes = (count, path) => `head -c ${count}M /dev/urandom >${path}`;

  test.concurrent("is 1 when a fork's parent took snapshots that pass the fork's storage", async () => {
    const files = { ...image('true'), 'task.toml': 'environment.storage_mb = 24' };
    const { id } = await trial([megabytes(9, 'scratch')], {
      files,
      ...CREDIT,
      checkpoints: { every_turns: 1 },
    });
    const script = ['', `${megabytes(9, '/var/more')}; ${givenUp('turns')}`, HELLO];
    const { result } = await trial(script, { task: id, fork_of: { trial: id, turn: 1 } });
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
  });

  test.concurrent("is 1 when an earlier step's patches would pass the storage", async () => {
    const files = {
      ...image('true'),
      'task.toml': 'steps = [{ name = "a" }, { name = "b" }]\nenvironment.storage_mb = 16',
      'steps/a/instruction.md': 'A.',
      'steps/b/instruction.md': 'B.',
    };
    const script = [HELLO, megabytes(6, 'scratch'), SUBMIT, givenUp('turns')];
    const { result } = await trial(script, { files, ...CREDIT });
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
  });

  // Under this guard the patch alone is graded.
  test.concurrent.each([
    ['added by force', 'echo new >build/fix; git add -f build/fix', 'build/fix'],
    ['moved into an ignored folder', 'git mv src/a build/fix; echo new >build/fix', 'build/fix'],
    [
      'untracked, and ignored since',
      `git rm -q --cached src/a; echo '*' >.gitignore; echo new >src/a`,
      'src/a',
    ],
    ['in an ignored repository', 'echo new >build/lib/f', 'build/lib/f'],
    ['in a new ignored repository', `mkdir build/n; cd build/n; echo new >f; ${COMMIT}`, 'build/n/f'],
    ['in a split index', 'git update-index --split-index; echo new >x.log; git add -f x.log', 'x.log'],
  ])('counts a fix that is %s', async (_what, command, path) => {
    const files = { ...REPOSITORY, ...passesIf(`grep new ${path}`) };
    const { id, result } = await trial([command], { files, ...DROP });
    expect([result.reward, (await regrade(id, DROP)).reward]).toEqual([1, 1]);
  });

  const OPERATIONS = `echo new | tee src/a build/out new.log; rm build/stale full/f; mkdir -p empty/inner; mkdir -m 700 own
    touch own/f; chmod 600 src/b; ln src/a hard; ln -s /nowhere build/link; mkfifo pipe; touch $'build/caf\\xe9\\n\\\\n' ./-x.log
    mkdir .GIT; touch .GIT/f; chmod 750 .`;
  test.concurrent.each([
    ['in a repository', REPOSITORY, OPERATIONS],
    ['for another user', image(`${SET_UP}; chown -R nobody: .`, 'USER nobody'), OPERATIONS],
    ['without a repository', image(`${SET_UP}; rm -r .git`), `${OPERATIONS}; chown daemon src/a`],
    ['when everything is ignored', REPOSITORY, `echo '*' >.gitignore; mkdir new; echo new | tee new/f src/a`],
    [
      'when files and folders swap',
      REPOSITORY,
      'rm -r build src/a full; touch build; mkdir src/a; ln -s /tmp full',
    ],
  ])('is the same in a new sandbox, %s', async (_what, files, command) => {
    const { id, result, outputs } = await trial([`set -e; ${command}`, FINGERPRINT], {
      files: { ...files, ...verifier(`${FINGERPRINT} >$logs/reward.txt`) },
      ...FRESH,
    });
    expect([result.reward, (await regrade(id)).reward]).toEqual([Number(outputs[1]), Number(outputs[1])]);
  });

  test.concurrent('needs an ignored file, so no edit gets false credit', async () => {
    const files = { ...REPOSITORY, ...passesIf('grep new build/out') };
    const { result } = await trial(['echo new >build/out; touch notes'], { files, ...FRESH, ...CREDIT });
    expect(result).toMatchObject({
      reward: 1,
      credit: { why: expect.stringContaining('control disagrees') },
    });
  });

  test.concurrent('is 1 where every sandbox starts with other files', async () => {
    const start = `date +%s%N | tee conf >run-$(date +%s%N); while :; do date +%s%N >>log; sleep 0.05; done & exec \\"$@\\"`;
    const files = {
      ...image('true', `ENTRYPOINT ["bash", "-c", "${start}", "-"]`),
      ...passesIf('grep new conf; grep hello hello.txt'),
    };
    const script = ['sleep 0.2; echo new >>conf; rm run-*', 'true', HELLO];
    const [fresh, inPlace] = await Promise.all([
      trial(script, { files, ...DROP, ...CREDIT }),
      trial(script, { files }),
    ]);
    expect([fresh.result.reward, (await regrade(inPlace.id)).reward]).toEqual([1, 1]);
  });

  test.concurrent('is 1 again from what the first release stored', async () => {
    const { id } = await trial([`${HELLO}; echo new >src/a`], { files: REPOSITORY });
    const { before, ...work } = JSON.parse(readFileSync(stored(id, 'work.json'), 'utf8'));
    rmSync(stored(id, before.file));
    // That release's baseline left out ignored repositories.
    writeFileSync(stored(id, 'work.json'), JSON.stringify({ ...work, base: '0'.repeat(40) }));
    expect((await regrade(id)).reward).toBe(1);
  });

  test.concurrent('is 1 beside a stray file of 70 MB, which the patch holds', async () => {
    const files = passesIf('grep hello hello.txt; cksum stray | cmp - sum');
    const stray = `head -c 70000000 /dev/urandom >stray; cksum stray >sum`;
    const { result } = await trial([`${HELLO}; ${stray}`], { files, ...DROP });
    expect([result.reward, result.patch_omits]).toEqual([1, undefined]);
  });

  test.concurrent('is 1 with more stray files than a patch may hold in so little memory', async () => {
    const files = {
      ...passesIf('grep hello hello.txt; ls s1 s2 s3'),
      'task.toml': 'environment.memory_mb = 64',
    };
    const strays = 'for n in 1 2 3; do head -c 6000000 /dev/urandom >s$n; done';
    const { result } = await trial([`${HELLO}; ${strays}`], { files, ...FRESH });
    expect([result.reward, result.patch_omits.paths.toSorted()]).toEqual([1, ['s1', 's2', 's3']]);
  });

  const library = (folder) =>
    `mkdir -p ${folder}; for n in {1..60}; do head -c 400000 /dev/urandom >${folder}/$n; done`;

  test.concurrent.each([
    ['in one new folder, and its patch has the fix', library('venv'), 'hello.txt'],
    [
      'spread out',
      `for n in {1..60}; do mkdir $n; head -c 400000 /dev/urandom >$n/60; done; mv 1 venv`,
      /^$/,
    ],
  ])('is 1 with more small files than a patch may hold %s', async (_how, command, patch) => {
    const files = {
      ...passesIf('grep hello hello.txt; ls venv/60'),
      'task.toml': 'environment.memory_mb = 64',
    };
    const { id, result } = await trial([`${HELLO}; ${command}`], { files, ...FRESH });
    expect(result).toMatchObject({ reward: 1, patch_omits: { paths: expect.arrayContaining(['venv/60']) } });
    expect(readFileSync(stored(id, 'final.patch'), 'utf8')).toMatch(patch);
  });

  test.concurrent("is 1 when the work is programs like ours, first on the image's PATH", async () => {
    const files = image('echo hello.txt >.gitignore', 'ENV PATH=/app/bin:$PATH');
    const own = `${HELLO}; mkdir bin; for name in git mv sort cat rm; do ln -s /bin/false bin/$name; done`;
    for (const request of [{}, FRESH]) {
      const { result } = await trial([own], { files: { ...files, ...passesIf('ls hello.txt') }, ...request });
      expect([result.reward, result.no_patch]).toEqual([1, undefined]);
    }
  });

  test.concurrent("is the patch's when the rest cannot be stored, and the result says why", async () => {
    const { result } = await trial([`${HELLO}; rm /usr/bin/uniq`], FRESH);
    expect(result).toMatchObject({ reward: 1, patch_omits: { rest_lost: expect.stringContaining('uniq') } });
  });

  test.concurrent('is 1 when an ENTRYPOINT is slow to seed the workspace', async () => {
    const entrypoint =
      'ENTRYPOINT ["sh", "-c", "sleep 4; echo seed >hello.txt; touch /up; exec \\"$@\\"", "-"]';
    const files = { ...image('true', entrypoint), ...passesIf('ls /up; grep hello hello.txt') };
    for (const request of [{}, FRESH])
      expect((await trial([HELLO], { files, ...request })).result.reward).toBe(1);
  });

  test.concurrent.each([
    [
      'pipes as rule files',
      'rm .gitignore; mkfifo .gitignore .gitattributes src/.gitignore',
      '-p .gitignore',
    ],
    [
      'endless rule files',
      'ln -sf /dev/zero .gitignore; mknod .gitattributes c 1 5; truncate -s 50G src/.gitignore',
      '-L .gitignore',
    ],
    [
      "pipes as git's files",
      'rm .git/{index,config}; mkdir -p n/.git; mkfifo .git/{index,config} n/.git/HEAD src/.git',
      '-d n',
    ],
    ['a pipe as a tracked file', 'rm src/a; mkfifo src/a', '-p src/a'],
    ['huge sparse files', 'truncate -s 50G src/a huge', '$(stat -c %s huge) -gt 1000000000'],
  ])('is 1, promptly, with %s', async (_what, command, check) => {
    const files = { ...REPOSITORY, ...passesIf(`grep hello hello.txt; [[ ${check} ]]`) };
    for (const request of [{}, { ...FRESH, ...CREDIT }]) {
      const { result } = await trial([`${HELLO}; ${command}`], { files, ...request });
      expect([result.reward, result.no_patch]).toEqual([1, undefined]);
      expect(result.timings.agent + result.timings.snapshot).toBeLessThan(60);
    }
  });

  test.concurrent('is 1 when git hangs, and the result says why there is no patch', async () => {
    const hang = `printf '#!/bin/sh\\nexec sleep 999' >/usr/local/bin/git; chmod +x /usr/local/bin/git`;
    const limits = { client_timeout_sec: 100 };
    const { id, result } = await trial([`${HELLO}; ${hang}`], { limits, ...CREDIT });
    expect(result).toMatchObject({ reward: 1, no_patch: "git's final timed out" });
    expect(await deployment.http('GET', `/v1/trials/${id}/patch`)).toMatchObject({
      status: 404,
      body: { error: { message: expect.stringContaining(result.no_patch) } },
    });
    expect((await deployment.cli(['show', id]).exited).stdout).toContain(`No patch: ${result.no_patch}`);
  });

  test.concurrent('is 0, and not null, for a patch that the policy made inapplicable', async () => {
    const forge = `printf '#!/bin/sh\\ncase $* in *--binary*) echo garbage;; *) exec /usr/bin/git "$@";; esac' >/usr/local/bin/git`;
    const { result } = await trial([`touch f; ${forge}; chmod +x /usr/local/bin/git`], FRESH);
    expect(result).toMatchObject({
      status: 'scored',
      reward: 0,
      stop_detail: expect.stringContaining('cannot apply final.patch'),
    });
  });
});
