import { expect, test } from '@jest/globals';
import { needsSandbox } from '../../support/skip';
import { tempDir } from '../../support/tasks';
import { outputOf, restoringEnv, useHost } from './harness';

restoringEnv();

needsSandbox('swerex').describe("SWE-ReX's server", () => {
  const host = useHost('swerex');

  test('is started again when a command kills it, and the command runs once', async () => {
    const script = 'echo x >>count; pkill -9 python3 && sleep 0.3 && cat count';
    expect(await outputOf(await host.create(), script)).toBe('x\n');
  });

  test("is named as the task's fault when neither the image nor the host has it", async () => {
    delete process.env.TRIALFLOW_SWEREX_DIR;
    await expect(host.newProvider().create(host.spec(), new AbortController().signal)).rejects.toMatchObject({
      kind: 'task',
      message: expect.stringMatching(/No module named.*TRIALFLOW_SWEREX_DIR/),
    });
  });

  test('is not looked for in a folder that has no Python', async () => {
    process.env.TRIALFLOW_SWEREX_DIR = tempDir();
    await expect(host.newProvider().check()).rejects.toThrow(
      /is not a Python with swe-rex.*pip install swe-rex/,
    );
  });
});
