import { expect, test } from '@jest/globals';
import fc from 'fast-check';
import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { captureLayer } from '../../../activities/checkpoint/capture';
import { SandboxFiles } from '../../../activities/checkpoint/files';
import { quote } from '../../../activities/sandbox/shell';
import { Scripts } from '../../../activities/workspace/scripts';
import { DirectoryStore } from '../../../store/directory';
import { needsSandbox } from '../../support/skip';
import { tempDir } from '../../support/tasks';
import { describeEachSandbox, needsUsers, run, unique, useHost } from '../sandbox/harness';

const RUNS = Number(process.env.TRIALFLOW_TEST_RUNS ?? 1);
const FINGERPRINT = readFileSync(join(__dirname, 'fingerprint.py'), 'utf8');
/** Each back end's checkpoints are restored on another, and so each restores another's. */
const OTHER = { docker: 'bubblewrap', bubblewrap: 'apptainer', apptainer: 'docker', kubernetes: 'docker' };

/** Under Apptainer no command can set it on a file of another group. */
const SETGID = 0o2000;

const NAMES = ['a', 'b', 'a b', `$'new\\nline'`, `$'\\xff'`, '-rf', 'ü*', 'n'.repeat(200)].map((name) =>
  name.startsWith('$') ? name : quote(name),
);
const name = fc.oneof(
  { weight: 3, arbitrary: fc.constantFrom(...NAMES.slice(0, 2)) },
  fc.constantFrom(...NAMES),
);
/** `$1` and `$2` are new folders. `$3` has the image's own files, if there is an image. */
const path = fc
  .tuple(fc.constantFrom('"$1"', '"$1"', '"$2"', '"$3"'), fc.array(name, { minLength: 1, maxLength: 3 }))
  .map(([top, names]) => [top, ...names].join('/'));
const anyPath = fc.oneof(
  { weight: 5, arbitrary: path },
  fc.constantFrom('"$3"/hooks', '"$3"/description', '"$3"/info/exclude'),
);

const operation = fc.tuple(fc.nat(15), anyPath, anyPath, fc.nat(0o7777)).map(([kind, one, other, number]) => {
  const parent = `mkdir -p -- "$(dirname -- ${one})"`;
  return [
    `${parent}; echo ${number} >${one}`,
    `${parent}; head -c ${number * 40} /dev/urandom >>${one}`,
    `mkdir -p ${one}`,
    `rm -rf ${one}`,
    `${parent}; mv -T ${other} ${one}`,
    `mv -T ${one} "$1"/swap; mv -T ${other} ${one}; mv -T "$1"/swap ${other}`,
    `${parent}; ln -fT ${other} ${one}`,
    `rm -rf ${one}; ln -sT ${other} ${one}`,
    `rm -rf ${one}; mkdir -p ${one}/a; touch ${one}/a/b`,
    `rm -rf ${one}; echo file >${one}`,
    `chmod ${((number & ~SETGID) | 0o700).toString(8)} ${one}`,
    `chown -h ${number}:${number + 1} ${one}`,
    // The size and the modification time stay as they were.
    `touch -r ${one} "$2"/time; printf x | dd of=${one} conv=notrunc; touch -r "$2"/time ${one}`,
    `${parent}; truncate -s 20M ${one}`,
    `python3 -c 'import os, sys; os.setxattr(sys.argv[1], "user.note", b"${number}")' ${one}`,
    // Under a name that no other operation opens, which would block.
    `${parent}; mkfifo ${one}.pipe; touch -h -d @${number} ${one}.pipe`,
  ][kind];
});
const turns = fc.array(fc.array(operation, { minLength: 25, maxLength: 40 }), { minLength: 4, maxLength: 4 });

/** Rare by chance: a hard link whose folder moves, twins whose folders swap, and a folder that becomes a link. */
const TRAPS = [
  [
    'mkdir "$1"/{l,m,x,y,d,e}; echo >"$1"/l/1; ln "$1"/l/1 "$1"/m/2; cd "$1"; echo 1 >x/t; echo 2 >y/t; touch {x,y}/t {d,e}/f',
  ],
  [
    'cd "$1"; mv l k; mv x z; mv y x; mv z y; rm -r d; ln -s e d; git init -q; git add k; git -c user.name=a -c user.email=a commit -qm a',
  ],
];

function filesOf(sandbox) {
  const caller = {
    attempt: 1,
    signal: new AbortController().signal,
    deadlineAt: Infinity,
    commandId: () => unique(),
    assertCurrent() {},
  };
  return new SandboxFiles(new Scripts(sandbox, caller));
}

async function fingerprint(sandbox, since: number) {
  const { state } = sandbox.paths;
  const done = await run(sandbox, `python3 -B - ${dirname(state)} ${since} ${state}/print`, {
    stdin: FINGERPRINT,
  });
  expect(done.output).toBe('');
  return JSON.parse(String(await sandbox.readFile(`${state}/print`, 2 ** 26)));
}

/** Takes a layer after each call. */
async function recorder(sandbox) {
  const [dir, files] = [tempDir(), filesOf(sandbox)];
  const spool = { newName: async () => randomUUID(), path: (file) => join(dir, file) };
  const first = await files.survey('now');
  const known = [...first.processes.signs.keys()];
  let { listing } = first;
  const layers = [];
  return {
    async capture() {
      const survey = await files.survey(listing);
      const taken = await captureLayer(files, survey, spool, {
        maxBytes: 2 ** 30,
        endsAt: Date.now() + 60_000,
      });
      listing = survey.listing;
      layers.push(taken.layer);
      return {
        ...taken,
        clash: survey.processes.services(known).clashWith(survey.records),
        alive: [...survey.processes.signs].flatMap(([id, what]) => (known.includes(id) ? [] : what)),
      };
    },
    async restore(other) {
      const shelf = { store: new DirectoryStore(dirname(dir)), trialId: basename(dir) };
      for (const layer of layers) await filesOf(other).apply('', shelf, layer);
    },
  };
}

async function expectRestored(from, to, kind: string, played: string[][]) {
  const specs = [from.spec(), to.spec()];
  const [original, copy] = await Promise.all([from.create(specs[0]), to.create(specs[1])]);
  const since = Date.now() / 1000 - 0.05;
  const starts = await Promise.all([original, copy].map((sandbox) => fingerprint(sandbox, 2 ** 40)));
  const { workdir, logs } = original.paths;
  const places =
    kind === 'local' ? [workdir, logs, `${logs}/agent`] : [workdir, '/opt', '/usr/share/git-core/templates'];
  const record = await recorder(original);
  for (const commands of played) {
    await run(original, `set -- ${places.join(' ')}\n${commands.join('\n')}`);
    await record.capture();
  }
  await record.restore(copy);
  const [want, got] = await Promise.all([original, copy].map((sandbox) => fingerprint(sandbox, since)));
  const changedIn = (start, end) =>
    Object.keys({ ...start, ...end }).filter(
      (each) => !isDeepStrictEqual(start[each]?.slice(0, 5), end[each]?.slice(0, 5)) || end[each].length > 5,
    );
  const changed = [...changedIn(starts[0], want), ...changedIn(starts[1], got)];
  // A folder that was renamed has files whose change time is old, so only the copy reads those.
  const pick = (print, other) =>
    Object.fromEntries(changed.map((each) => [each, print[each]?.slice(0, other[each]?.length)]));
  expect(changed.length).toBeGreaterThan(10);
  expect(pick(got, want)).toEqual(pick(want, want));
  await Promise.all([from.provider.destroy(specs[0]), to.provider.destroy(specs[1])]);
}

describeEachSandbox('checkpoints', (host, kind) => {
  const otherKind = OTHER[kind] ?? kind;
  const other = useHost(otherKind);

  needsSandbox(otherKind).describe(`restored on ${otherKind}`, () =>
    needsUsers(kind).test(
      'hold every change that random commands make',
      () =>
        fc.assert(
          fc.asyncProperty(turns, async (played) => {
            await expectRestored(host, other, kind, [
              ...TRAPS,
              ...played.slice(0, kind === 'swerex' ? 0 : undefined),
            ]);
            if (kind === 'kubernetes') await expectRestored(other, host, kind, [...TRAPS, ...played]);
          }),
          { numRuns: RUNS, endOnFailure: true },
        ),
      120_000 * RUNS,
    ),
  );

  test('store nothing for a turn that only reads, and tell which processes a command has left', async () => {
    const sandbox = await host.create();
    await run(sandbox, 'setsid bash -c "while sleep 0.1; do :; done" >/dev/null 2>&1 &');
    const record = await recorder(sandbox);
    await run(sandbox, 'ls -R . /etc; cat /etc/passwd; sleep 0.1 & wait');
    expect(await record.capture()).toMatchObject({ layer: {}, bytes: 0, alive: [] });
    await run(sandbox, `env -i setsid tail -f /dev/null >/dev/null 2>&1 & echo $! >pid; sleep 0.2`);
    expect((await record.capture()).alive).toEqual(['its process tail was running']);
    await run(sandbox, 'kill $(<pid); while grep -q ") [^Z]" /proc/$(<pid)/stat; do :; done');
    expect((await record.capture()).alive).toEqual([]);
  });

  if (kind !== 'local')
    test("know a daemon that has shed its marks, and the files of the image's own services", async () => {
      const sandbox = await host.create();
      await run(sandbox, 'setsid sleep 600 3<>/opt/database >>/opt/log 2>&1 &');
      const record = await recorder(sandbox);
      await run(sandbox, 'echo >>/opt/log');
      expect((await record.capture()).clash).toBeUndefined();
      await run(
        sandbox,
        'echo >>/opt/database; env -i prlimit --locks=5:5 setsid tail -f /dev/null >/dev/null 2>&1 & sleep 0.2',
      );
      expect(await record.capture()).toMatchObject({
        clash: 'a service of the image was using /opt/database, which has changed',
        alive: ['its process tail was running'],
      });
    });
});
