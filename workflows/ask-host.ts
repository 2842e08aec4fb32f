import { proxyActivities } from '@temporalio/workflow';
import type { HostActivities } from '../activities';

type Questions = Pick<HostActivities, 'shareTrajectory' | 'awaitCalls'>;

export type Question = {
  [Name in keyof Questions]: { name: Name; args: Parameters<Questions[Name]> };
}[keyof Questions];

/** Puts a question to the host that serves `taskQueue`. So a gateway needs no route to any host. */
export function askHost(taskQueue: string, question: Question, timeoutMs: number): Promise<boolean | number> {
  const host = proxyActivities<Questions>({
    taskQueue,
    scheduleToCloseTimeout: timeoutMs,
    retry: { maximumAttempts: 1 },
  });
  return question.name === 'awaitCalls'
    ? host.awaitCalls(...question.args)
    : host.shareTrajectory(...question.args);
}
