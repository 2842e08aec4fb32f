import { beforeAll, expect, test } from '@jest/globals';
import { text } from 'node:stream/consumers';
import { awaitFile, describeEachSandbox, outputOf, run, unique, untilFile } from './harness';

/** Prints the names of the NAME.pid files whose process is alive. */
const SURVIVORS = `for file in *.pid; do
  case $(ps -o stat= -p "$(<"$file")") in '' | *Z*) ;; *) echo "\${file%.pid}" ;; esac
done`;

describeEachSandbox('commands', (host) => {
  let sandbox;
  beforeAll(async () => {
    sandbox = await host.create(host.spec({}, { env: { FROM_TASK: 'task', BOTH: 'task', step: 'kept' } }));
  });

  test('report their output and exit code', async () => {
    expect(await run(sandbox, 'echo hi')).toEqual({
      output: 'hi\n',
      returncode: 0,
      droppedBytes: 0,
      timedOut: false,
      outOfMemory: false,
      durationMs: expect.any(Number),
    });
  });

  test.each([
    ['', 0],
    ['exit 3', 3],
    ['exit 255', 255],
    ['no-such-program', 127],
    ['--version', 127],
    ['+1', 127],
    ['echo "unclosed', 2],
    ['kill -TERM $$', 143],
    ['kill -INT $$', 130],
    ['kill -KILL $$', 137],
    ['kill -TERM 0', 143],
  ])('%j exits with %d', async (script, returncode) => {
    expect(await run(sandbox, script)).toMatchObject({ returncode, timedOut: false, outOfMemory: false });
  });

  test.each([99_000, 140_000, 5_000_000])('may be %d bytes long', async (length) => {
    const script = `wc -c <<'END' | tr -d ' '\n${'x'.repeat(length)}\nEND\nexit 7`;
    expect(await run(sandbox, script)).toMatchObject({ output: `${length + 1}\n`, returncode: 7 });
  });

  test.each([0, 200_000])('may hold any byte, with %d bytes of padding', async (padding) => {
    const bytes = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte));
    const script = [`#${'x'.repeat(padding)}\ncat >bytes <<'END'\n`, bytes, '\nEND\n'];
    await run(sandbox, Buffer.concat(script.map((part) => Buffer.from(part))));
    const written = await sandbox.readFile(`${sandbox.paths.workdir}/bytes`, 1000);
    expect(written.toString('hex')).toBe(`${bytes.subarray(1).toString('hex')}0a`);
  });

  test('have standard error merged in order, even when they reopen it', async () => {
    const script = 'echo 1; echo 2 >&2; echo 3 >/dev/stderr; echo 4 >/dev/stdout; printf 5';
    expect(await outputOf(sandbox, script)).toBe('1\n2\n3\n4\n5');
  });

  test('have bad UTF-8 replaced, and a character split over two writes kept', async () => {
    const script = String.raw`printf 'a\xff\0b\xc3'; sleep 0.05; printf '\xa9'`;
    expect(await outputOf(sandbox, script)).toBe('a\ufffd\0bé');
  });

  test('read an empty standard input', async () => {
    expect(await run(sandbox, 'cat')).toMatchObject({ output: '', returncode: 0 });
  });

  test('end a pipeline quietly when its reader leaves', async () => {
    expect(await outputOf(sandbox, 'yes | head -n 1')).toBe('y\n');
  });

  test('each get a fresh shell', async () => {
    await run(sandbox, 'export LEFT=over; cd /; helper() { :; }; set -e');
    expect(await outputOf(sandbox, 'false; echo "${LEFT-unset} $PWD $(type -t helper)"')).toBe(
      `unset ${sandbox.paths.workdir} \n`,
    );
  });

  test("get their own variables over the task's, whatever the names, and their own folder", async () => {
    const env = { BOTH: `it's "$x"\n=`, command: 'mine', PATH: '/nowhere' };
    const script = 'printf "%s|" "$FROM_TASK" "$BOTH" "$step" "$command" "$PATH" "$PWD"';
    expect(await outputOf(sandbox, script, { env, cwd: '/' })).toBe(
      `task|it's "$x"\n=|kept|mine|/nowhere|/|`,
    );
  });

  test('do not run in a folder that is missing', async () => {
    const { output, returncode } = await run(sandbox, 'echo ran', { cwd: '/no/such/folder' });
    expect(returncode).toBe(1);
    expect(output).toMatch(/^[^\n]*\/no\/such\/folder[^\n]*\n$/);
  });

  test("a timeout kills the whole tree and spares an earlier turn's background job", async () => {
    const own = await host.create();
    const child = (name) => `bash -c 'trap "" TERM; echo $$ >${name}.pid; exec sleep 600'`;
    await run(own, `${child('earlier')} & ${awaitFile('earlier.pid')}`);
    const script = `echo partial
      ${child('stubborn')} &
      setsid ${child('session')} &
      (${child('orphan')} &)
      env -i ${child('bare')} &
      (setsid env -i ${child('daemon')} >/dev/null 2>&1 &)
      sleep 600`;
    expect(await run(own, script, { timeoutMs: 2000 })).toMatchObject({
      output: 'partial\n',
      returncode: -1,
      timedOut: true,
    });
    expect(await outputOf(own, 'echo *.pid')).toBe(
      'bare.pid daemon.pid earlier.pid orphan.pid session.pid stubborn.pid\n',
    );
    expect(await outputOf(own, SURVIVORS)).toBe('earlier\n');
  });

  test('an attached program gets what is written to it and answers, until it exits', async () => {
    const channel = await sandbox.attach('exec head -n 2', undefined);
    channel.stdin.write('one\ntwo\n');
    expect(await text(channel.stdout).finally(() => channel.close())).toBe('one\ntwo\n');
  });

  test('a command that closes its output is waited for, and still times out', async () => {
    expect(await run(sandbox, 'exec >&- 2>&-; sleep 0.2; exit 3')).toMatchObject({ returncode: 3 });
    expect(await run(sandbox, 'exec >&- 2>&-; sleep 600', { timeoutMs: 100 })).toMatchObject({
      timedOut: true,
    });
  });

  test.each([1, 63, 64, 20_000])('output may hold %d NULs', async (count) => {
    expect(await outputOf(sandbox, `head -c ${count} /dev/zero`)).toBe('\0'.repeat(count));
  });

  test('a timeout ends a command that stopped itself', async () => {
    expect(await run(sandbox, 'kill -STOP $$', { timeoutMs: 200 })).toMatchObject({ timedOut: true });
  });

  test('a timeout spares the command of the same id in another sandbox', async () => {
    const [other, id] = [await host.create(), unique()];
    const bystander = run(other, `touch started; ${awaitFile('go')}; echo lived`, { id });
    await untilFile(other, 'started');
    expect((await run(sandbox, 'sleep 600', { id, timeoutMs: 100 })).timedOut).toBe(true);
    await run(other, 'touch go');
    expect(await bystander).toMatchObject({ output: 'lived\n', returncode: 0 });
  });

  test.each(['sleep 600 &', 'setsid sleep 600 &'])('%j does not hold up the turn', async (job) => {
    expect(await run(sandbox, `${job} echo ok`)).toMatchObject({ output: 'ok\n', timedOut: false });
  });

  test("a background child's later output shows in no turn, and does not kill it", async () => {
    const first = {
      id: unique(),
      script: `{ ${awaitFile('speak')}; head -c 3000000 /dev/zero && touch spoke; } & echo first`,
    };
    expect(await outputOf(sandbox, first.script, first)).toBe('first\n');
    expect(await outputOf(sandbox, `touch speak; ${awaitFile('spoke')}; echo second`)).toBe('second\n');
    expect(await outputOf(sandbox, first.script, first)).toBe('first\n');
  });

  test('a background flood neither holds up the turn nor reaches the next', async () => {
    expect(await run(sandbox, 'yes & echo $! >flood')).toMatchObject({ returncode: 0, timedOut: false });
    expect(await outputOf(sandbox, 'kill "$(<flood)" && echo alive')).toBe('alive\n');
  });

  test.each([1000, 1001, 262_144, 262_145, 524_288, 786_432, 786_433, 3_000_000])(
    'output of %d bytes keeps its head and tail and counts the rest',
    async (length) => {
      const all = Array.from({ length: 500_000 }, (_, index) => `${index}\n`)
        .join('')
        .slice(0, length);
      const script = `seq 0 499999 | head -c ${length}`;
      for (const maxOutputBytes of [1000, 524_288]) {
        const [half, droppedBytes] = [maxOutputBytes / 2, Math.max(0, length - maxOutputBytes)];
        const capped = `${all.slice(0, half)}\n[${droppedBytes} bytes of output dropped]\n${all.slice(-half)}`;
        const result = await run(sandbox, script, { maxOutputBytes });
        expect(result.droppedBytes).toBe(droppedBytes);
        expect(result.output === (droppedBytes ? capped : all)).toBe(true);
      }
    },
  );

  test('standard error is kept apart if asked, with its own limit, and standard input arrives', async () => {
    const apart = { separateStderr: true, maxOutputBytes: 8 };
    const quick = { ...apart, id: unique(), stdin: 'a\0b' };
    for (const script of ['wc -c; echo no >/dev/stderr', 'exit 1'])
      expect(await run(sandbox, script, quick)).toMatchObject({
        output: '3\n',
        stderr: 'no\n',
        returncode: 0,
      });
    const flood = `{ printf head; head -c 3000000 /dev/zero; printf tail; } >&2; sleep 0.1; echo out; sleep 60 &`;
    expect(await run(sandbox, flood, { ...apart, env: { BASH_ENV: '/dev/null' } })).toMatchObject({
      output: 'out\n',
      stderr: 'head\n[3000000 bytes of output dropped]\ntail',
    });
    expect(await run(sandbox, ':', apart)).toMatchObject({ output: '', stderr: '' });
  });

  test('output is cut between characters', async () => {
    expect(await outputOf(sandbox, 'printf ééééé', { maxOutputBytes: 6 })).toBe(
      'é\n[6 bytes of output dropped]\né',
    );
  });

  test("500 MB without a newline fills neither the worker's memory nor the disk", async () => {
    const own = await host.create();
    const kilobytes = `du -sk '${own.paths.state}' 2>/dev/null | cut -f1`;
    // Pieces are pruned while the command runs, so this loop ends.
    const script = `printf head; head -c 500000000 /dev/zero
      until (($(${kilobytes}) < 2000)); do sleep 0.02; done; printf tail`;
    const before = process.memoryUsage.rss();
    let peak = before;
    const sampler = setInterval(() => (peak = Math.max(peak, process.memoryUsage.rss())), 10);
    const result = await run(own, script, { maxOutputBytes: 8 }).finally(() => clearInterval(sampler));
    expect(result).toMatchObject({
      output: 'head\n[500000000 bytes of output dropped]\ntail',
      droppedBytes: 500_000_000,
      returncode: 0,
    });
    expect(peak - before).toBeLessThan(100e6);
  });
});
