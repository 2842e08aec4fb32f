import { expect, test } from '@jest/globals';
import { awaitFile, describeEachSandbox, outputOf, run, until, untilFile } from './harness';

const COUNTED = `echo x >>count; echo before; ${awaitFile('go')}; echo after; exit 4`;
const OUTCOME = { output: 'before\nafter\n', returncode: 4 };
const id = 'turn-0';

describeEachSandbox('an id never runs twice', (host) => {
  test('after it has finished', async () => {
    const spec = host.spec();
    const sandbox = await host.create(spec);
    const first = await run(sandbox, `touch go; ${COUNTED}`, { id });
    expect(first).toMatchObject(OUTCOME);
    expect(await run(sandbox, COUNTED, { id })).toEqual(first);
    expect(await run(await host.newProvider().open(spec), COUNTED, { id })).toEqual(first);
    expect(await outputOf(sandbox, 'cat count')).toBe('x\n');
  });

  test('when the connection drops and a new worker attaches', async () => {
    const spec = host.spec();
    const observer = await host.create(spec);
    const dying = host.newProvider();
    const dropped = run(await dying.open(spec), COUNTED, { id });
    await untilFile(observer, 'count');
    dying.close();
    await expect(dropped).rejects.toThrow('the connection was closed');

    const attached = run(await host.newProvider().open(spec), COUNTED, { id });
    await run(observer, 'sleep 0.3; touch go');
    expect(await attached).toMatchObject(OUTCOME);
    expect(await outputOf(observer, 'cat count')).toBe('x\n');
  });

  test('when the caller stops waiting, and the timeout holds with nobody attached', async () => {
    const sandbox = await host.create();
    const controller = new AbortController();
    const script = 'echo x >>count; echo partial; echo $$ >pid; exec sleep 600';
    const abandoned = run(sandbox, script, { id, timeoutMs: 2000, signal: controller.signal });
    await untilFile(sandbox, 'pid');
    controller.abort(new Error('cancelled'));
    await expect(abandoned).rejects.toThrow('cancelled');

    await until(async () => (await run(sandbox, 'kill -0 "$(<pid)"')).returncode !== 0);
    expect(await run(sandbox, script, { id })).toMatchObject({ output: 'partial\n', timedOut: true });
    expect(await outputOf(sandbox, 'cat count')).toBe('x\n');
  });

  test('when several workers send it at once', async () => {
    const spec = host.spec();
    const sandbox = await host.create(spec);
    const workers = await Promise.all([1, 2, 3].map(() => host.newProvider().open(spec)));
    for (let turn = 0; turn < 20; turn++) {
      const results = await Promise.all(
        workers.map((worker) => outputOf(worker, 'echo x >>count; grep -c x count', { id: `turn-${turn}` })),
      );
      expect(results).toEqual(workers.map(() => `${turn + 1}\n`));
    }
    expect(await outputOf(sandbox, 'grep -c x count')).toBe('20\n');
  });
});
