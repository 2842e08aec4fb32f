import { expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { spawnSync } from 'node:child_process';
import { symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { labelsOf } from '../../../activities/sandbox/docker/labels';
import { Watchdogs } from '../../../activities/sandbox/docker/watchdogs';
import { imageToml, outputOf, until, useHost } from './harness';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { tempDir, writeFiles } from '../../support/tasks';
import { composeFile, labelled, sidecar } from '../task/support';

const containersOf = ({ trialId }) =>
  new Docker().listContainers({ all: true, filters: { label: [`trialflow.trial=${trialId}`] } });
const remains = ({ trialId }) => labelled(`trialflow.trial=${trialId}`);

describeDocker('a Compose project', () => {
  const host = useHost('docker');
  const project = (services, more = {}, overrides = {}) =>
    host.spec(composeFile({ services, ...more }), overrides);

  test.concurrent(
    'is built, confined and adopted, notices a stopped sidecar, and leaves nothing',
    async () => {
      const file = {
        services: {
          main: {
            volumes: ['data:/data', '${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}'],
            environment: ['SEEN=${GIVEN} ${ALLOWED} ${HOME:-hidden} $$1', 'DOCKER_HOST'],
          },
          db: {
            build: { context: 'db', args: { WORD: 'built' } },
            container_name: 'fixed-name',
            ports: ['8000:8000'],
            restart: 'always',
            labels: { 'trialflow.egress': 'bridge', own: 'kept' },
            deploy: { resources: { limits: { memory: '64M' } } },
            volumes: ['data:/data', '${HOST_AGENT_LOGS_PATH}:/shared'],
            healthcheck: { test: 'test -e /shared/word', interval: '0.2s', retries: 100 },
          },
        },
        volumes: { data: { name: 'fixed-volume' } },
      };
      const dockerfile = `FROM ${BASE_IMAGE}\nARG WORD\nENV WORD=$WORD\nCMD echo $WORD | tee /data/word /shared/word; sleep 600\n`;
      const given = 'a"$b\\\n\'${c}';
      const spec = host.spec(
        { ...composeFile(file), 'environment/db/Dockerfile': dockerfile },
        { env: { GIVEN: given }, consent: { compose: [], variables: { ALLOWED: 'yes' } } },
      );
      const sandbox = await host.create(spec);
      expect(
        await outputOf(
          sandbox,
          'pwd; cat /data/word /logs/agent/word; echo "$GIVEN|$SEEN|$DOCKER_HOST"; getent hosts db fixed-name | wc -l',
        ),
      ).toBe(`/app\nbuilt\nbuilt\n${given}|${given} yes hidden $1|\n2\n`);
      const made = await containersOf(spec);
      const db = new Docker().getContainer(made.find(({ Names }) => Names[0].includes('-db-')).Id);
      expect((await db.inspect()).HostConfig).toMatchObject({
        PortBindings: {},
        PidsLimit: 128,
        Memory: 2 ** 26,
        RestartPolicy: { Name: 'on-failure' },
      });
      const { Labels } = (await db.inspect()).Config;
      expect([Labels['trialflow.egress'], Labels.own]).toEqual([undefined, 'kept']);
      expect((await remains(spec)).join()).not.toContain('fixed');

      const adopted = await host.newProvider().create(spec, new AbortController().signal);
      expect((await containersOf(spec)).map(({ Id }) => Id).sort()).toEqual(made.map(({ Id }) => Id).sort());
      const hook = { id: 'hook', script: 'echo ran >>/data/hook; exit 3', timeoutMs: 60_000 };
      expect([await sandbox.sidecars.run('db', hook), await adopted.sidecars.run('db', hook)]).toEqual([
        3, 3,
      ]);
      expect(await outputOf(sandbox, 'cat /data/hook')).toBe('ran\n');

      await sandbox.sidecars.assertIntact();
      await db.stop({ t: 0 });
      await expect(sandbox.sidecars.assertIntact()).rejects.toThrow('"db" was stopped from outside');
      expect(await host.provider.list(spec.trialId)).toEqual([{ trialId: spec.trialId, role: 'main' }]);
      await host.newProvider().destroy(spec);
      expect([await remains(spec), await host.provider.list(spec.trialId)]).toEqual([[], []]);
    },
  );

  test.concurrent.each([
    ['no-network', 'public'],
    ['public', 'no-network'],
  ])(
    'under %s and then %s keeps its sidecars, and has a way out only while it should',
    async (first, second) => {
      const spec = host.spec({
        ...composeFile({ services: { db: sidecar('python3 -m http.server 80') } }),
        'task.toml': `verifier.network_mode = "${second}"\n${imageToml(`network_mode = "${first}"`)}`,
      });
      const sandbox = await host.create(spec);
      const waysOut = async () => {
        const joined = (await containersOf(spec)).flatMap(({ NetworkSettings }) =>
          Object.keys(NetworkSettings.Networks),
        );
        const networks = await Promise.all(joined.map((name) => new Docker().getNetwork(name).inspect()));
        return networks.filter(({ Internal }) => !Internal).length;
      };
      expect(await waysOut()).toBe(first === 'public' ? 2 : 0);
      await sandbox.setNetwork(true);
      await sandbox.setNetwork(true);
      expect(await waysOut()).toBe(2);
      await sandbox.setNetwork(false);
      expect(await waysOut()).toBe(0);
      expect(
        await outputOf(sandbox, 'until : </dev/tcp/db/80; do sleep 0.1; done 2>/dev/null; echo reached'),
      ).toBe('reached\n');
      await host.provider.destroy(spec);
      expect(await remains(spec)).toEqual([]);
    },
  );

  test.concurrent('that is cancelled while it waits for health leaves nothing', async () => {
    const healthcheck = { test: 'false', interval: '1s', retries: 600 };
    const spec = project({
      main: { depends_on: { db: { condition: 'service_healthy' } } },
      db: sidecar(undefined, { healthcheck }),
    });
    const cancel = new AbortController();
    const creating = host.provider.create(spec, cancel.signal).catch((error) => error.name);
    await until(async () => (await containersOf(spec)).some(({ State }) => State === 'running'));
    cancel.abort();
    expect(await creating).toBe('AbortError');
    await host.provider.destroy(spec);
    expect(await remains(spec)).toEqual([]);
  });

  test.concurrent(
    'has a watchdog that removes it at its time, as does an image with an ENTRYPOINT',
    async () => {
      const specs = [
        project({ db: sidecar(undefined, { volumes: ['data:/data'] }) }, { volumes: { data: {} } }),
        host.spec({
          'task.toml': '',
          'environment/Dockerfile': `FROM ${BASE_IMAGE}\nENTRYPOINT sleep 600\n`,
        }),
      ];
      await Promise.all(specs.map((spec) => host.create(spec)));
      expect(await Promise.all(specs.map(async (spec) => (await remains(spec)).length))).toEqual([4, 1]);
      const isWatched = ({ trialId }) => spawnSync('pgrep', ['-f', `watched/${trialId}@main`]).status === 0;
      expect(specs.map(isWatched)).toEqual([true, true]);

      // Another, whose time has come. A short expiry would race with the create.
      for (const spec of specs)
        new Watchdogs(tempDir()).start({ ...spec, expiresAt: Date.now() }, labelsOf(host.hostId, spec));
      await until(async () => (await Promise.all(specs.map(remains))).flat().length === 0);
      await Promise.all(specs.map((spec) => host.provider.destroy(spec)));
      await until(() => !specs.some(isWatched));
    },
  );

  test.concurrent('says what a service printed if it does not come up', async () => {
    const spec = project({
      main: { depends_on: { db: { condition: 'service_completed_successfully' } } },
      db: sidecar('echo "no licence: é"; exit 7'),
    });
    await expect(host.create(spec)).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringContaining('The service "db" printed: no licence: é'),
    });
  });

  test.concurrent(
    "needs consent for the host's files and privileges, key by key, before anything is made",
    async () => {
      const outside = writeFiles(tempDir(), { 'host.env': 'A=1\n' });
      const db = sidecar(undefined, {
        privileged: true,
        cap_add: ['SYS_PTRACE'],
        pid: 'host',
        volumes: [`${outside}:/host`],
        security_opt: ['seccomp=unconfined'],
      });
      const spec = project(
        { db, other: { build: outside, volumes: ['data:/data'], privileged: false } },
        { volumes: { data: { driver_opts: { device: outside } } } },
      );
      const error = await host.create(spec).catch((thrown) => thrown);
      expect(error.message.match(/(services|volumes)\.\w+\.\w+/g).sort()).toEqual([
        ...['cap_add', 'pid', 'privileged', 'security_opt', 'volumes'].map((key) => `services.db.${key}`),
        'services.other.build',
        'volumes.data.driver_opts',
      ]);
      expect(await host.provider.list(spec.trialId)).toEqual([]);

      const mounting = (compose) =>
        project({ main: { volumes: [`${outside}:/host:ro`] } }, {}, { consent: { compose, variables: {} } });
      await expect(host.create(mounting(['privileged']))).rejects.toThrow('--allow-compose volumes');
      expect(await outputOf(await host.create(mounting(['volumes'])), 'cat /host/host.env')).toBe('A=1\n');

      const linked = project({ main: { env_file: 'link.env' } });
      symlinkSync(join(outside, 'host.env'), join(linked.task.environment.dir, 'link.env'));
      await expect(host.provider.vet(linked)).rejects.toThrow('services.main.env_file');
      await expect(host.provider.vet(project({}, { include: [outside] }))).rejects.toThrow(
        '--allow-compose include',
      );
    },
  );

  test.concurrent.each([
    ['services:\n  a: [\n', /docker-compose.yaml is not valid YAML: .* line 3/],
    ['services:\n  a: { imag: x }\n', /Compose cannot read .*imag/],
    [
      `\ufeffservices:\r\n  main:\r\n    network_mode: bridge\r\n`,
      'services.main.network_mode would get round "no-network"',
    ],
  ])('%j is refused with %s', async (text, message) => {
    const files = {
      'environment/docker-compose.yaml': text,
      'task.toml': imageToml('allow_internet = false'),
    };
    await expect(host.create(host.spec(files))).rejects.toThrow(message);
  });
});
