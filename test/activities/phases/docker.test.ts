import { expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { startPolicy } from '../../support/policy';
import { eventually, startCli } from '../../support/processes';
import { makeTask, tempDir } from '../../support/tasks';
import { HELLO, useDeployment, verifier } from '../../support/trials';

const image = (lines) => ({ 'environment/Dockerfile': `FROM ${BASE_IMAGE}\n${lines}\n` });
const credit = { utility: 'reward' };

describeDocker('a task in Docker', () => {
  const { trial } = useDeployment({
    flags: ['--allow-env', 'ALLOWED'],
    env: { ALLOWED: 'from the host', PRIVATE: 'secret' },
  });

  test.concurrent('gets its prebuilt image, files, workdir, users and allowed variables', async () => {
    const files = {
      'task.toml': `agent.user = "nobody"
        verifier = { user = "daemon", env = { WHO = "\${ALLOWED}" } }
        environment = { docker_image = "${BASE_IMAGE}", workdir = "/srv/work", env = { A = "\${ALLOWED}", B = "\${PRIVATE:-fallback}" } }`,
      'environment/Dockerfile': null,
      'environment/data/input.txt': 'input',
      ...verifier(
        `[[ $(whoami),$PWD,$WHO == 'daemon,/srv/work,from the host' ]] && echo 1 >$logs/reward.txt`,
      ),
    };
    const { result, outputs } = await trial(
      ['echo "$(whoami),$PWD,$(<data/input.txt),$A,$B,$WHO"; ls -d /tests /solution 2>/dev/null'],
      { files },
    );
    expect(outputs[0]).toBe('nobody,/srv/work,input,from the host,fallback,\n');
    expect(result).toMatchObject({ status: 'scored', reward: 1 });
  });

  test.concurrent('fails when it wants a variable that the operator has not allowed', async () => {
    const { result } = await trial([], { files: { 'task.toml': 'environment.env.A = "${PRIVATE}"' } });
    expect(result).toMatchObject({ status: 'failed', reward: null, error: { kind: 'task' } });
    expect(result.error.message).toContain('--allow-env PRIVATE');
  });

  test.concurrent.each([
    ['no git', 'WORKDIR /app\nRUN rm -f $(which -a git)', /has no git/],
    ['/ as its working directory', 'WORKDIR /', /working directory is \//],
  ])('scores, without credit, when its image has %s', async (_what, lines, why) => {
    const { result } = await trial([HELLO], { files: image(lines), credit });
    expect(result).toMatchObject({ status: 'scored', reward: 1, credit: { status: 'unavailable' } });
    expect(result.credit.why).toMatch(why);
  });

  test.concurrent.each([
    ['the image', 'USER nobody', ''],
    ['the task', '', 'agent.user = "nobody"\nverifier.user = "nobody"'],
  ])("keeps the agent's files its own in a new sandbox, when %s names its user", async (_who, line, toml) => {
    const files = {
      ...image(`WORKDIR /app\nRUN git init -q && touch old && chown -R nobody: .\n${line}`),
      'task.toml': toml,
      ...verifier('find old new -user nobody -group nogroup | wc -l >$logs/reward.txt'),
    };
    const { result } = await trial(['echo 1 >old; mkdir new; touch new/f'], { files, credit });
    expect(result).toMatchObject({ reward: 3, credit: { status: 'ok', blocks: [{ delta: 2 }] } });
  });

  test.concurrent('is snapshotted from the root of a linked worktree, by its ignore rules', async () => {
    const files = {
      ...image(`WORKDIR /main
        RUN git init -q && mkdir sub && touch sub/f tracked.log && git add -A \\
          && git -c user.name=t -c user.email=t@example.com commit -qm start && git worktree add -qb work /linked \\
          && echo '*.log' >/linked/.gitignore && mkdir -p .git/info && echo '*.tmp' >.git/info/exclude
        WORKDIR /linked/sub`),
      ...verifier('cat f ../tracked.log | wc -l >$logs/reward.txt'),
    };
    const { result } = await trial(['echo 1 | tee f ../tracked.log new.log new.tmp'], { files, credit });
    expect(result.error).toBeNull();
    expect(result.credit).toMatchObject({
      status: 'ok',
      blocks: [{ paths: ['sub/f', 'tracked.log'], delta: 2 }],
    });
  });

  test.concurrent('leaves no container or slot after Ctrl-C', async () => {
    const dataDir = tempDir();
    const policy = await startPolicy(['sleep 600']);
    const run = startCli([
      'run',
      makeTask(),
      '--base-url',
      policy.url,
      '--model',
      'm',
      '--json',
      '--data-dir',
      dataDir,
    ]);
    const containers = (id) =>
      new Docker().listContainers({ all: true, filters: { label: [`trialflow.trial=${id}`] } });
    try {
      await eventually('the first turn', () => policy.calls.length > 0);
      const [, id] = await eventually('progress', () => /^(task-\S+) /m.exec(run.output.stderr));
      await eventually('its container', async () => (await containers(id)).length === 1);
      const { code, stdout } = await run.stop('SIGINT');
      expect(code).toBe(130);
      expect(JSON.parse(stdout)).toMatchObject({ id, status: 'aborted', reward: null });
      expect(await containers(id)).toEqual([]);
      expect(readdirSync(join(dataDir, 'slots'))).toEqual([]);
    } finally {
      policy.close();
      await run.stop('SIGINT');
    }
  });
});
