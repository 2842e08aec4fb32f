import { proxyActivities } from '@temporalio/workflow';

const { nothing } = proxyActivities<{ nothing: () => Promise<void> }>({
  taskQueue: 'host',
  startToCloseTimeout: 60_000,
});

export async function empty(activities: number): Promise<void> {
  for (let done = 0; done < activities; done++) await nothing();
}
